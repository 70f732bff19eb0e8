#include "models/projection.h"

#include "base/error.h"

namespace nybble {

RmsNorm read_norm(Checkpoint& checkpoint, const std::string& module, int size, float epsilon) {
  return {checkpoint.vector(module + ".weight", size, 1), epsilon};
}

Projection::Projection(Model& model, Checkpoint& checkpoint, const std::vector<Module>& modules, bool biased,
                       Epilogue epilogue, const std::optional<RmsNorm>& norm) {
  int columns = 0;
  for (const Module& module : modules) {
    const ModuleWeights weights = checkpoint.linear(module);
    const bool cuts_a_block = weights.scheme.weights.has_blocks() && columns % kBlockedPartRows != 0;
    if (slots_.empty() || slots_.back()->layer.problem.scheme != weights.scheme || cuts_a_block) {
      if (columns % 8 != 0) fail("{} cannot be joined to a neighbour whose size is no multiple of 8", module.name);
      slots_.push_back(&model.linears.emplace_back());
      slots_.back()->layer = {{weights.scheme, 0, module.inputs}, {}, norm};
    }
    LinearSlot& slot = *slots_.back();
    slot.modules.push_back(module.name);
    slot.layer.parts.push_back({weights.source, {}});
    if (biased) slot.layer.parts.back().bias = checkpoint.vector(module.name + ".bias", module.outputs, 0);
    slot.layer.problem.outputs += module.outputs;
    columns += module.outputs;
  }
  if (slots_.size() == 1) slots_.front()->layer.problem.epilogue = epilogue;
}

void Projection::apply(const Matrix& input, const Matrix& output, int rows) const {
  Range columns;
  for (const LinearSlot* slot : slots_) {
    columns = {columns.end, columns.end + slot->layer.problem.output_columns()};
    slot->kernel->apply(input, output.slice(columns), rows);
  }
}

}  // namespace nybble
