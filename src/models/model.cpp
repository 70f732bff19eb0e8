#include "models/model.h"

namespace nybble {

void Workspace::allocate(Backend& backend, int rows) {
  for (const Use use : {kProjected, kMixed})
    matrices_[use] = backend.allocate(backend.activation_type(), rows, columns_[use]);
}

Matrix Workspace::matrix(Use use, int columns) const {
  return {matrices_[use].data, matrices_[use].type, columns, round_up(columns, kRowAlignment)};
}

int Model::kv_kind(int window) {
  const auto kind = std::ranges::find(kv_windows, window) - kv_windows.begin();
  if (kind == std::ssize(kv_windows)) kv_windows.push_back(window);
  return static_cast<int>(kind);
}

// Counts four bytes a value, and the workspace and a rotated input twice, to cover the back end's own scratch.
uint64_t Model::activation_bytes(const StepLimits& limits) const {
  int rotated = 0;
  for (const LinearSlot& slot : linears) {
    if (slot.layer.problem.scheme.transform.rotation) rotated = std::max(rotated, slot.layer.problem.inputs);
  }
  return sizeof(float) * limits.rows * (hidden_size + 2 * (workspace.columns() + rotated)) +
         sizeof(float) * limits.outputs * (hidden_size + vocabulary);
}

void Model::allocate_activations(Backend& backend, const StepLimits& limits) {
  workspace.allocate(backend, limits.rows);
  residual_ = backend.allocate(Element::kF32, limits.rows, hidden_size);
  sampled_residual_ = backend.allocate(Element::kF32, limits.outputs, hidden_size);
  logits_ = backend.allocate(Element::kF32, limits.outputs, vocabulary);
}

void Model::forward(Backend& backend, int rows, int outputs) const {
  embedding->kernel->look_up(residual_);
  for (size_t i = 0; i + 1 < blocks.size(); ++i) blocks[i]->apply(backend, workspace, residual_, rows);
  if (outputs == 0) return;
  const Matrix& sampled = outputs == rows ? residual_ : sampled_residual_;
  if (outputs < rows) backend.gather_outputs(residual_, sampled);
  blocks.back()->apply(backend, workspace, sampled, outputs);
  head->kernel->apply(sampled, logits_, outputs);
  backend.sample(logits_);
}

}  // namespace nybble
