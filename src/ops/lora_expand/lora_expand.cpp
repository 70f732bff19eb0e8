#include "ops/lora_expand/lora_expand.h"

#include <cmath>

#include "ops/gate/gate.h"

namespace nybble {

LoraExpandOp::LoraExpandOp(std::shared_ptr<const LoraLayer> own, std::optional<Gating> then)
    : LoraOp(std::move(own)), gating_(then) {
  const int width = layer->outputs() / (gating_ ? 2 : 1);
  std::vector<int> ends;
  for (const LoraLayer::Target& part : layer->parts) ends.push_back((ends.empty() ? 0 : ends.back()) + part.outputs);
  for (int first = 0; first < width; first = blocks_.back().columns.end) {
    Block& block = blocks_.emplace_back(Block{{first, std::min(first + (gating_ ? 128 : 256), width)}});
    for (const int side : {0, 1}) {
      const int skipped = gating_ ? side * width : 0;
      const auto end = std::ranges::upper_bound(ends, skipped + first);
      block.parts[side] = static_cast<int>(end - ends.begin());
      block.columns.end = std::min(block.columns.end, *end - skipped);
    }
  }
}

std::vector<float> LoraExpandOp::constants() const {
  const Gating gating = gating_.value_or(Gating{});
  std::vector<float> numbers = {gating.alpha, gating.limit, gating.offset, gating.cubic};
  for (const auto& [columns, parts] : blocks_) {
    for (const int number : {columns.begin, columns.end, parts[0], parts[1]})
      numbers.push_back(static_cast<float>(number));
  }
  return numbers;
}

// Only a GPU's programs gate here, so no step of a model makes this copy.
void LoraExpandOp::multiply(const OpCall& call, const OpHost& host, AddDots add_dots) const {
  if (!gating_) return add_products(call, call.output, host, add_dots);
  const int outputs = layer->outputs();
  std::vector<float> values(size_t{1} * call.rows * outputs);
  const Matrix both{values.data(), Element::kF32, outputs, outputs};
  for (int row = 0; row < call.rows; ++row) std::copy_n(call.inputs[1].row<float>(row), outputs, both.row<float>(row));
  add_products(call, both, host, add_dots);
  GateOp(*gating_).reference({std::span(&both, 1), call.output, call.rows}, host);
}

void LoraExpandOp::add_products(const OpCall& call, const Matrix& output, const OpHost& host, AddDots add_dots) const {
  const int sums = layer->sums();
  const int sides = gating_ ? 2 : 1;
  for_each_task(call, host, sides * static_cast<int>(blocks_.size()), [&](AdapterUse use, int row, int task) {
    const auto& [columns, parts] = blocks_[task / sides];
    const int part = parts[task % sides];
    const int first_column = task % sides * call.output.columns + columns.begin;
    const Matrix& table = call.inputs.back();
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
      add_dots(shrunk, table.row<float>(use.slot * output.columns + first_column) + first, table.stride,
               std::span(output.row<float>(row) + first_column, columns.size()));
    }
  });
}

PortableLaunch LoraExpandOp::launch(const OpCall& call, int /*sequences*/) const {
  PortableLaunch shape = launch_tiles(call.rows, static_cast<int>(blocks_.size()), 1);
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
    problems.push_back({std::make_shared<LoraExpandOp>(layer, layer->norm ? Gating{1.702F, 5, 1} : Gating::gelu()),
                        {{layer->shrunk_columns(), true}, {layer->outputs()}, op->table_shape()},
                        {layer->outputs() / 2}});
  }
  return problems;
}

}  // namespace nybble
