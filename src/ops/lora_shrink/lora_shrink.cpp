#include "ops/lora_shrink/lora_shrink.h"

namespace nybble {

// The sum after the last part's is that of the squares.
void LoraShrinkOp::reference(const OpCall& call, const OpHost& host) const {
  const int sums = layer->sums();
  for_each_task(call, host, sums + 1, [&](AdapterUse use, int row, int sum) {
    if (sum < sums && sum % layer->rank >= use.rank) return;
    const float* input = call.inputs[0].row<float>(row);
    const float* weights = sum < sums ? call.inputs[1].row<float>(use.slot * sums + sum) : input;
    for (int term = 0, first = 0; term < layer->terms(); ++term, first += kLoraSplit) {
      call.output.row<float>(row)[term * (sums + 1) + sum] =
          static_cast<float>(dot_in_fp64(input + first, weights + first, std::min(kLoraSplit, layer->inputs - first)));
    }
  });
}

PortableLaunch LoraShrinkOp::launch(const OpCall& call, int /*sequences*/) const {
  constexpr int kRanksOfBlock = 4;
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
