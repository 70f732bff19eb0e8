#include "engine/plan.h"

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/shortage.h"
#include "models/families.h"

namespace nybble {
namespace {

// A named kernel is meant for the blocks. Heads and routers are usually of another format, and would make most names
// an error. A table that is only looked up needs no kernel, and is kept in the emulation's plain layout.
KernelOverrides overrides_for(LinearSlot::Role role, KernelOverrides overrides) {
  if (role != LinearSlot::Role::kBlock && overrides.linear != kEmulation) overrides.linear = "auto";
  if (role == LinearSlot::Role::kEmbedding) overrides.linear = kEmulation;
  return overrides;
}

StepLimits step_limits(const Model& model, const Platform& platform, const EngineOptions& options) {
  // A scored row keeps a whole row of logits, so few are scored at a time.
  constexpr int kScoredRows = 128;
  StepLimits limits{.sequences = options.max_num_seqs,
                    .context = options.max_model_len.value_or(model.max_context),
                    .kv_kinds = static_cast<int>(model.kv_windows.size()),
                    .vocabulary = model.vocabulary};
  if (limits.context > model.max_context && !options.allows_long_context) {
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

void select_kernels(Model& model, const Platform& platform, const Arithmetic& arithmetic,
                    const KernelOverrides& overrides) {
  const KernelTable& table = kernel_table();
  std::string module;
  try {
    for (LinearSlot& slot : model.linears) {
      module = slot.modules.front();
      const auto select = slot.role == LinearSlot::Role::kExperts ? select_experts : select_linear;
      slot.selection = select(table, platform, slot.bank.problem(), arithmetic, overrides_for(slot.role, overrides));
      slot.selection.bytes *= slot.bank.present().size();
    }
    for (AttentionSlot& slot : model.attentions) {
      module = slot.module;
      slot.selection = select_attention(table, platform, slot.layer.problem, arithmetic, overrides);
    }
  } catch (const Error& error) {
    fail("{}: {}", module, error.what());
  }
}

void choose_tiles(Model& model, const Platform& platform, const EngineOptions& options) {
  for (LinearSlot& slot : model.linears)
    slot.selection.tiles = options.tiles.choices(
        TileKey::of(platform.name, slot.selection.kernel, slot.bank, options.arithmetic.batch_invariant));
}

Plan draft_plan(const std::filesystem::path& folder, const Platform& platform, const EngineOptions& options) {
  const bool on_gpu = platform.device == Device::kCuda;
  if (on_gpu && options.arithmetic.float32) fail("--dtype float32 is not offered on CUDA; add --device cpu");
  Checkpoint checkpoint(folder, options.checkpoint);
  Plan plan{.platform = platform,
            .model = describe_model(checkpoint),
            .notices = checkpoint.notices(),
            .context_is_required = options.max_model_len || options.longest_sequence,
            .converts_half = on_gpu && (options.asked_for_half || checkpoint.dtype() == Element::kF16)};
  select_kernels(*plan.model, platform, options.arithmetic, options.kernels);
  choose_tiles(*plan.model, platform, options);
  plan.backend = {options.threads, options.arithmetic, step_limits(*plan.model, platform, options),
                  options.checkpoint.dummy};
  const double share = on_gpu ? options.gpu_memory_utilization : 1;
  plan.memory = plan_memory(*plan.model, plan.backend.limits, on_gpu ? Element::kBF16 : Element::kF32,
                            {static_cast<uint64_t>(share * platform.memory_bytes), options.kv_cache_bytes,
                             options.kv_cache_tokens, !on_gpu && options.prefix_caching});
  plan.prefix_caching = options.prefix_caching;
  if (!plan.context_is_required && plan.memory.longest_context > 0)
    plan.backend.limits.context = plan.memory.longest_context;
  return plan;
}

Plan make_plan(const std::filesystem::path& folder, const Platform& platform, EngineOptions options) {
  if (platform.device == Device::kCpu && !options.kv_cache_bytes) options.kv_cache_bytes = options.cpu_kv_cache_bytes;
  options.kernels = resolve_overrides(kernel_table(), options.kernels);
  Plan plan = draft_plan(folder, platform, options);
  for (const std::string& text : plan.notices) notice("{}", text);
  if (!plan.fits()) plan.shortage = describe_shortage(plan, folder, options);
  return plan;
}

}  // namespace nybble
