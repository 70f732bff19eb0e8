#include "ops/lora_expand/lora_expand.h"

#include <cmath>

namespace nybble {

LoraExpandOp::LoraExpandOp(std::shared_ptr<const LoraLayer> own) : LoraOp(std::move(own)) {
  constexpr int kColumnsOfBlock = 256;
  for (int part = 0, first = 0; part < std::ssize(layer->parts); ++part) {
    for (const int end = first + layer->parts[part].outputs; first < end; first = blocks.back().columns.end)
      blocks.push_back({part, {first, std::min(first + kColumnsOfBlock, end)}});
  }
}

std::vector<float> LoraExpandOp::constants() const {
  std::vector<float> numbers;
  for (const Block& block : blocks) {
    for (const int number : {block.part, block.columns.begin, block.columns.end})
      numbers.push_back(static_cast<float>(number));
  }
  return numbers;
}

void LoraExpandOp::multiply(const OpCall& call, const OpHost& host, AddDots add_dots) const {
  const int sums = layer->sums();
  for_each_task(call, host, static_cast<int>(blocks.size()), [&](AdapterUse use, int row, int task) {
    const auto [part, columns] = blocks[task];
    const Matrix& table = call.inputs[1];
    const auto total = [&](int sum) {
      double all = 0;
      for (int term = 0; term < layer->terms(); ++term) all += call.inputs[0].row<float>(row)[term * (sums + 1) + sum];
      return all;
    };
    // Only the random inputs of a check make the squares negative.
    const double factor = layer->norm ? 1 / std::sqrt(std::abs(total(sums)) / layer->inputs + layer->norm->epsilon) : 1;
    std::array<float, kLoraRankUnit> shrunk{};
    for (int first = 0; first < use.rank; first += kLoraRankUnit) {
      for (int i = 0; i < kLoraRankUnit; ++i)
        shrunk[i] = static_cast<float>(factor * total(part * layer->rank + first + i));
      add_dots(shrunk, table.row<float>(use.slot * call.output.columns + columns.begin) + first, table.stride,
               std::span(call.output.row<float>(row) + columns.begin, columns.size()));
    }
  });
}

PortableLaunch LoraExpandOp::launch(const OpCall& call, int /*sequences*/) const {
  PortableLaunch shape = launch_tiles(call.rows, static_cast<int>(blocks.size()), 1);
  // Without a norm, the mean square counts as 1.
  shape.floats = {layer->norm ? 1.0F / layer->inputs : 0, layer->norm ? layer->norm->epsilon : 1};
  return shape;
}

std::vector<float> LoraExpandOp::slot_values(const Adapter& adapter) const {
  std::vector<float> values(size_t{1} * slot_rows() * layer->rank);
  size_t first_row = 0;
  for (const auto& [module, outputs, origin] : layer->parts) {
    const auto own = adapter.modules.find(module);
    for (int row = 0; own != adapter.modules.end() && row < outputs; ++row) {
      const float* from = &own->second.b[size_t{1} * origin.row(row) * own->second.rank];
      for (int r = 0; r < own->second.rank; ++r) values[(first_row + row) * layer->rank + r] = from[r] * origin.factor;
    }
    first_row += outputs;
  }
  return values;
}

std::vector<OpProblem> lora_expand_examples() {
  std::vector<OpProblem> problems;
  for (const auto& layer : example_lora_layers()) {
    const auto op = std::make_shared<LoraExpandOp>(layer);
    problems.push_back({op, {{layer->shrunk_columns(), true}, op->table_shape()}, {layer->outputs(), !layer->norm}});
  }
  return problems;
}

}  // namespace nybble
