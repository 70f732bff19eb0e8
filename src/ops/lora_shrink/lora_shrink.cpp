#include "ops/lora_shrink/lora_shrink.h"

namespace nybble {

// A task makes as many sums as a GPU's block does, and the first also that of the squares.
void LoraShrinkOp::multiply(const OpCall& call, const OpHost& host, AddDots add_dots) const {
  const int sums = layer->sums();
  const Matrix& table = call.inputs[1];
  for_each_task(call, host, sums / kRanksOfBlock, [&](AdapterUse use, int row, int task) {
    const int first_sum = task * kRanksOfBlock;
    if (first_sum % layer->rank >= use.rank) return;
    for (int term = 0, first = 0; term < layer->terms(); ++term, first += kLoraSplit) {
      const std::span<const float> input(call.inputs[0].row<float>(row) + first,
                                         std::min(kLoraSplit, layer->inputs - first));
      const auto write = [&](const float* weights, int sum, int count) {
        const std::span<float> own(call.output.row<float>(row) + term * (sums + 1) + sum, count);
        std::ranges::fill(own, 0.0F);
        add_dots(input, weights, table.stride, own);
      };
      write(table.row<float>(use.slot * sums + first_sum) + first, first_sum, kRanksOfBlock);
      if (task == 0) write(input.data(), sums, 1);
    }
  });
}

PortableLaunch LoraShrinkOp::launch(const OpCall& call, int /*sequences*/) const {
  return launch_tiles(call.rows, layer->sums() / kRanksOfBlock, layer->terms());
}

std::vector<float> LoraShrinkOp::slot_values(const Adapter& adapter) const {
  const size_t inputs = layer->inputs;
  std::vector<float> values(slot_rows() * inputs);
  for (size_t part = 0; part < layer->parts.size(); ++part) {
    const auto& [module, outputs, origin] = layer->parts[part];
    const auto own = adapter.modules.find(module);
    for (int r = 0; own != adapter.modules.end() && r < own->second.rank; ++r) {
      const float* from = &own->second.a[size_t{1} * r * origin.inputs + origin.first_column];
      float* to = &values[(part * layer->rank + r) * inputs];
      for (size_t i = 0; i < inputs; ++i) to[i] = from[i] * (layer->norm ? layer->norm->weight[i] : 1);
    }
  }
  return values;
}

std::vector<OpProblem> lora_shrink_examples() {
  std::vector<OpProblem> problems;
  for (const auto& layer : example_lora_layers()) {
    const auto op = std::make_shared<LoraShrinkOp>(layer);
    problems.push_back(
        {op, {{layer->inputs, layer->norm.has_value()}, op->table_shape()}, {layer->shrunk_columns(), true}});
  }
  return problems;
}

}  // namespace nybble
