#include "engine/plan.h"

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/strings.h"
#include "models/families.h"

namespace nybble {
namespace {

// A named kernel is meant for the blocks. The head is usually of another format, and would make most names an error.
// A table that is only looked up needs no kernel, and is kept in the emulation's plain layout.
KernelOverrides overrides_for(LinearSlot::Role role, KernelOverrides overrides) {
  if (role == LinearSlot::Role::kHead && overrides.linear != kEmulation) overrides.linear = "auto";
  if (role == LinearSlot::Role::kEmbedding) overrides.linear = kEmulation;
  return overrides;
}

void select_kernels(Model& model, const Platform& platform, const EngineOptions& options) {
  const KernelTable& table = kernel_table();
  const KernelOverrides overrides = resolve_overrides(table, options.kernels);
  std::string module;
  try {
    for (LinearSlot& slot : model.linears) {
      module = slot.modules.front();
      slot.selection =
          select_linear(table, platform, slot.layer.problem, options.arithmetic, overrides_for(slot.role, overrides));
    }
    for (AttentionSlot& slot : model.attentions) {
      module = slot.module;
      slot.selection = select_attention(table, platform, slot.layer.problem, options.arithmetic, overrides);
    }
  } catch (const Error& error) {
    fail("{}: {}", module, error.what());
  }
}

StepLimits step_limits(const Model& model, const Platform& platform, const EngineOptions& options) {
  // A scored row keeps a whole row of logits, so few are scored at a time.
  constexpr int kScoredRows = 128;
  StepLimits limits{.sequences = options.max_num_seqs,
                    .context = options.max_model_len.value_or(model.max_context),
                    .kv_kinds = static_cast<int>(model.kv_windows.size()),
                    .vocabulary = model.vocabulary};
  if (limits.context > model.max_context) {
    fail("--max-model-len {} is past the model's context of {} tokens", limits.context, model.max_context);
  }
  if (options.longest_sequence > limits.context) {
    fail("a sequence of {} tokens is past the context of {} tokens", *options.longest_sequence, limits.context);
  }
  limits.context = options.longest_sequence.value_or(limits.context);
  const int rows = options.max_num_batched_tokens.value_or(platform.device == Device::kCpu ? 512 : 8192);
  limits.rows = static_cast<int>(std::min<int64_t>(rows, int64_t{limits.context} * limits.sequences));
  limits.outputs = std::min(limits.rows, std::max(limits.sequences, options.scores ? kScoredRows : 1));
  return limits;
}

}  // namespace

Plan make_plan(const std::filesystem::path& folder, const Platform& platform, const EngineOptions& options) {
  const bool on_gpu = platform.device == Device::kCuda;
  if (on_gpu && options.arithmetic.float32) fail("--dtype float32 is not offered on CUDA; add --device cpu");
  Checkpoint checkpoint(folder, options.checkpoint);
  Plan plan{.platform = platform,
            .model = describe_model(checkpoint),
            .context_is_required = options.max_model_len || options.longest_sequence,
            .converts_half = on_gpu && (options.asked_for_half || checkpoint.dtype() == Element::kF16)};
  select_kernels(*plan.model, platform, options);
  plan.backend = {options.threads, options.arithmetic, step_limits(*plan.model, platform, options),
                  options.checkpoint.dummy};
  const double share = on_gpu ? options.gpu_memory_utilization : 1;
  plan.memory = plan_memory(*plan.model, plan.backend.limits, static_cast<uint64_t>(share * platform.memory_bytes));
  if (!plan.context_is_required && plan.memory.longest_context > 0)
    plan.backend.limits.context = plan.memory.longest_context;
  return plan;
}

std::optional<std::string> memory_shortage(const Plan& plan) {
  const MemoryPlan& memory = plan.memory;
  if (memory.longest_context >= plan.backend.limits.context) return std::nullopt;
  if (memory.longest_context > 0) {
    return fmt::format("KV for {} tokens does not fit in the {} that the weights leave; --max-model-len {} would",
                       plan.backend.limits.context, format_bytes(memory.available - memory.weights),
                       memory.longest_context);
  }
  const LinearSlot& first = plan.model->linears.front();
  const char* remedy =
      first.layer.problem.scheme.weights.has_scales() ? "use a device with more memory" : "try --quantization int4";
  return fmt::format("the model needs {} for weights and {} for activations, but {} has {}; {}",
                     format_bytes(memory.weights), format_bytes(memory.activations), plan.platform.name,
                     format_bytes(memory.available),
                     memory.weights < memory.available ? "lower --max-num-batched-tokens" : remedy);
}

}  // namespace nybble
