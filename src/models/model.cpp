#include "models/model.h"

#include <limits>

#include "base/error.h"

namespace nybble {

void Workspace::reserve(Use use, int columns, int rows_a_token) {
  const int64_t values = int64_t{rows_a_token} * round_up(columns, kRowAlignment);
  if (values > std::numeric_limits<int>::max() / 16) fail("a layer with {} activations a token is too wide", values);
  values_a_token_[use] = std::max<int>(values_a_token_[use], values);
}

uint64_t Workspace::bytes_a_token(Element activation_type) const {
  const uint64_t narrow = values_a_token_[kProjected] + values_a_token_[kMixed] + values_a_token_[kSpare];
  return narrow * bit_width(activation_type) / 8 + sizeof(float) * values_a_token_[kWide];
}

void Workspace::allocate(Backend& backend, int tokens) {
  for (int use = 0; use < kUses; ++use) {
    matrices_[use] =
        backend.allocate(use == kWide ? Element::kF32 : backend.activation_type(), tokens, values_a_token_[use]);
  }
}

Matrix Workspace::matrix(Use use, int columns) const {
  return {matrices_[use].data, matrices_[use].type, columns, round_up(columns, kRowAlignment)};
}

int Model::kv_kind(int window) {
  const auto kind = std::ranges::find(kv_windows, window) - kv_windows.begin();
  if (kind == std::ssize(kv_windows)) kv_windows.push_back(window);
  return static_cast<int>(kind);
}

// A back end's own scratch is taken to hold the widest input once in fp32, and twice more if that is rotated.
uint64_t Model::activation_bytes(const StepLimits& limits, Element activation_type) const {
  uint64_t scratch = 0;
  for (const LinearSlot& slot : linears) {
    const LinearProblem& problem = slot.bank.problem();
    scratch = std::max(
        scratch, uint64_t{problem.scheme.transform.rotation ? 3U : 1U} * slot.bank.pairs_a_token() * problem.inputs);
  }
  for (const AttentionSlot& slot : attentions)
    scratch = std::max<uint64_t>(scratch, slot.layer.problem.input_columns());
  return limits.rows * (workspace.bytes_a_token(activation_type) + sizeof(float) * (hidden_size + scratch)) +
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
