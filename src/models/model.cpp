#include "models/model.h"

namespace nybble {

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
  return limits.rows * (workspace.bytes_a_token(activation_type) + sizeof(float) * scratch) +
         main.activation_bytes(limits.rows, limits.outputs, activation_type) +
         (drafter ? drafter->activation_bytes(limits.rows, limits.sequences, activation_type) : 0);
}

void Model::allocate_activations(Backend& backend, const StepLimits& limits) {
  workspace.allocate(backend, limits.rows);
  main.allocate_activations(backend, limits.rows, limits.outputs);
  if (drafter) drafter->allocate_activations(backend, limits.rows, limits.sequences);
  if (host.backend == nullptr) return;
  host.workspace = workspace;
  host.workspace.allocate(*host.backend, limits.rows);
  host.residual = host.backend->allocate(Element::kF32, limits.rows, main.hidden_size);
  host.in_transit.resize(size_t{1} * limits.rows * main.hidden_size);
}

}  // namespace nybble
