#include "engine/plan.h"

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "engine/pooling_plan.h"
#include "engine/shortage.h"
#include "models/families.h"

namespace nybble {
namespace {

// Enough to keep the device busy, and few enough that a prompt holds up no reply for long.
int usual_rows(Device device) {
  if (device == Device::kCpu) return 512;
  return device == Device::kCuda ? 8192 : 2048;
}

StepLimits step_limits(const Model& model, const Platform& platform, const EngineOptions& options) {
  // A scored row keeps a whole row of logits, so few are scored at a time. CUDA has kernels of their own for longer
  // chunks, which scores should go through too.
  const int scored_rows =
      platform.device == Device::kCuda ? std::clamp((1 << 26) / model.main.vocabulary, 128, 1024) : 128;
  // So does a draft, and a step with more rows than this is bound by arithmetic, where drafts gain nothing.
  constexpr int kMaxRowsWithDrafts = 1024;
  StepLimits limits{.sequences = options.max_num_seqs,
                    .context = options.max_model_len.value_or(model.max_context),
                    .kv_kinds = static_cast<int>(model.kv_windows.size()),
                    .vocabulary = model.main.vocabulary,
                    .drafts = options.speculation.drafts,
                    .adapters = options.lora.slots};
  if (limits.context > model.max_context && !options.allows_long_context) {
    fail("--max-model-len {} is past the model's context of {} tokens", limits.context, model.max_context);
  }
  if (options.longest_sequence > limits.context) {
    fail("a sequence of {} tokens is past the context of {} tokens", *options.longest_sequence, limits.context);
  }
  limits.context = options.longest_sequence.value_or(limits.context);
  const int rows = options.max_num_batched_tokens.value_or(usual_rows(platform.device));
  limits.rows = static_cast<int>(std::min<int64_t>(rows, int64_t{limits.context} * limits.sequences));
  const int with_drafts = std::min(limits.sequences * (1 + limits.drafts), kMaxRowsWithDrafts);
  limits.outputs = std::min(limits.rows, std::max({limits.sequences, with_drafts, options.scores ? scored_rows : 1}));
  return limits;
}

// Prompts go about 3% faster on CUDA in steps of twice the usual length, where fewer tiles are part empty. Those are
// taken where they cost little of the cache.
void lengthen_steps(Plan& plan, const MemoryBudget& budget) {
  constexpr double kKeptShare = 0.9;
  StepLimits longer = plan.backend.limits;
  longer.rows = static_cast<int>(std::min(int64_t{2} * longer.rows, int64_t{longer.context} * longer.sequences));
  MemoryPlan memory = plan_memory(*plan.model, longer, plan.platform.activation_type(), budget);
  const auto keeps_most = [](const KvKind& left, const KvKind& before) {
    return left.pages >= kKeptShare * before.pages;
  };
  if (memory.longest_context < plan.memory.longest_context ||
      memory.state_slots < kKeptShare * plan.memory.state_slots ||
      !std::ranges::equal(memory.kv_kinds, plan.memory.kv_kinds, keeps_most))
    return;
  plan.backend.limits = longer;
  plan.memory = std::move(memory);
}

void describe_drafter(Program& program, Description& description, const EngineOptions& options) {
  const SpeculationOptions& speculation = options.speculation;
  try {
    Checkpoint checkpoint(speculation.folder,
                          {.quantization = speculation.quantization,
                           .activations = options.checkpoint.activations == "none" ? "none" : "auto",
                           .threads = options.threads,
                           .dummy = speculation.dummy_weights,
                           .fp8_kv = options.checkpoint.fp8_kv});
    add_drafter(program, checkpoint, options.max_model_len);
    for (const std::string& text : checkpoint.notices()) description.notices.push_back("in the drafter: " + text);
  } catch (const Error& error) {
    fail("the drafter {}: {}", speculation.folder.string(), error.what());
  }
}

void check_offload(const Model& model, const MemoryPlan& memory, const EngineOptions& options) {
  if (options.offload_bytes == 0) return;
  if (!model.has_experts()) fail("--cpu-offload-gb moves experts to the host, and this model has none");
  const uint64_t needed = memory.offloaded * options.ranks.on_host;
  if (const uint64_t there = detect_platform("cpu").memory_bytes; needed > there)
    fail("--cpu-offload-gb moves {} of experts to the host, which has {}", format_bytes(needed), format_bytes(there));
}

Description describe_with(const std::filesystem::path& folder, const Platform& platform, const EngineOptions& options,
                          int rank, std::optional<Towers> towers) {
  using enum SpeculationOptions::Method;
  Checkpoint checkpoint(folder, options.checkpoint);
  if (checkpoint.pooling()) prepare_pooling(*checkpoint.pooling(), folder, options);
  const Placement placement = {{rank, options.ranks.count},
                               options.ranks.whole_experts,
                               options.offload_bytes,
                               options.ranks.leader_alone,
                               platform.device == Device::kCuda && options.offload_bytes == 0,
                               platform.device != Device::kCpu,
                               options.lora};
  Program program = describe_model(checkpoint, options.speculation.method == kMtp, options.max_model_len,
                                   towers ? &*towers : nullptr);
  Description description;
  description.notices = checkpoint.notices();
  description.dtype = checkpoint.dtype();
  description.pooling = checkpoint.pooling();
  if (options.speculation.method == kDrafter) describe_drafter(program, description, options);
  description.model = std::make_unique<Model>(std::move(program), placement,
                                              claimed_chains(platform, options.arithmetic, options.kernels),
                                              offered_expansions(platform, options.arithmetic, options.kernels));
  select_kernels(*description.model, platform, options.arithmetic, options.kernels);
  choose_tiles(*description.model, platform, options);
  if (towers) description.encoders = plan_encoders(*std::move(towers), platform, options, rank, description.notices);
  return description;
}

// Encoders give way where they would keep a model from starting, or leave it little context.
Plan plan_within_memory(const std::filesystem::path& folder, const Platform& platform, EngineOptions& options) {
  constexpr int kEnoughContext = 8192;
  constexpr int kSmallPictureTokens = 1024;
  Plan plan = draft_plan(folder, platform, options);
  int wanted =
      plan.context_is_required ? plan.backend.limits.context : std::min(plan.model->max_context, kEnoughContext);
  if (plan.encoders.empty() || plan.memory.longest_context >= wanted) return plan;
  EngineOptions without = options;
  without.media.lacks_memory = true;
  Plan text = draft_plan(folder, platform, without);
  wanted = std::min(wanted, text.memory.longest_context);
  if (plan.fits() && plan.memory.longest_context >= wanted) return plan;
  options.media.max_tokens = kSmallPictureTokens;
  plan = draft_plan(folder, platform, options);
  plan.notices.push_back(fmt::format("memory is short, so pictures are scaled down to {} tokens", kSmallPictureTokens));
  if (plan.fits() && plan.memory.longest_context >= wanted) return plan;
  options = without;
  if (text.fits()) text.notices.emplace_back("memory is short, so only text is taken");
  return text;
}

Plan checked_plan(const std::filesystem::path& folder, const Platform& platform, EngineOptions options) {
  if (platform.device == Device::kCpu && !options.kv_cache_bytes) options.kv_cache_bytes = options.cpu_kv_cache_bytes;
  if (platform.device == Device::kCpu) options.offload_bytes = 0;
  options.kernels = resolve_overrides(kernel_table(), options.kernels);
  Plan plan = plan_within_memory(folder, platform, options);
  check_offload(*plan.model, plan.memory, options);
  if (!plan.fits()) plan.shortage = describe_shortage(plan, folder, options);
  return plan;
}

}  // namespace

void choose_tiles(Model& model, const Platform& platform, const EngineOptions& options) {
  for (LinearSlot& slot : model.linears)
    slot.selection.tiles = options.tiles.choices(
        TileKey::of(platform.name, slot.selection.kernel, slot.grouped, options.arithmetic.batch_invariant));
}

std::string describe_refusals(const Selection& selection) {
  std::vector<std::string> reasons;
  reasons.reserve(selection.refused.size());
  for (const RefusedKernel& refusal : selection.refused) reasons.push_back(refusal.kernel + ": " + refusal.reason);
  return join(reasons, "; ");
}

// A model whose towers cannot be read still answers text.
Description describe_rank(const std::filesystem::path& folder, const Platform& platform, const EngineOptions& options,
                          int rank) {
  try {
    return describe_with(folder, platform, options, rank, wanted_towers(folder, platform, options));
  } catch (const Error& error) {
    if (!options.media.is_wanted || std::string_view(error.what()).starts_with("--mm-processor-kwargs")) throw;
    Description text = describe_with(folder, platform, options, rank, Towers{.why_skipped = "it cannot be used"});
    text.notices.push_back(fmt::format("only text is taken, since an encoder cannot be used: {}", error.what()));
    return text;
  }
}

Plan draft_plan(const std::filesystem::path& folder, const Platform& platform, const EngineOptions& options) {
  const bool on_gpu = platform.device != Device::kCpu;
  const bool in_bf16 = platform.activation_type() == Element::kBF16;
  if (in_bf16 && options.arithmetic.float32) fail("--dtype float32 is not offered on CUDA; add --device cpu");
  Description leader = describe_rank(folder, platform, options, 0);
  Plan plan;
  plan.folder = folder;
  plan.options = options;
  plan.platform = platform;
  plan.model = std::move(leader.model);
  plan.notices = std::move(leader.notices);
  plan.encoders = std::move(leader.encoders);
  plan.pooling = std::move(leader.pooling);
  uint64_t encoder_bytes = 0;
  for (const EncoderPlan& encoder : plan.encoders) encoder_bytes += encoder.bytes;
  plan.context_is_required = options.max_model_len || options.longest_sequence;
  plan.converts_half = in_bf16 && (options.asked_for_half || leader.dtype == Element::kF16);
  plan.backend = {options.threads, options.arithmetic, step_limits(*plan.model, platform, options),
                  options.checkpoint.dummy};
  const double share =
      (on_gpu ? options.gpu_memory_utilization : 1) / ceil_div(options.ranks.on_host, platform.devices);
  // Only CUDA records graphs. A drafter's steps follow from the rows of the model's, which therefore stay as they are.
  const bool pads_steps = platform.device == Device::kCuda && options.offload_bytes == 0 && !plan.model->uses_host &&
                          plan.backend.limits.drafts == 0;
  const MemoryBudget budget = {static_cast<uint64_t>(share * platform.memory_bytes),
                               options.kv_cache_bytes,
                               options.kv_cache_tokens,
                               !on_gpu && options.prefix_caching,
                               platform.largest_buffer,
                               options.prefix_caching,
                               pads_steps,
                               encoder_bytes};
  plan.memory = plan_memory(*plan.model, plan.backend.limits, platform.activation_type(), budget);
  plan.prefix_caching = options.prefix_caching;
  // About 30 ms of an H100. Other devices have small steps anyway.
  constexpr double kPacedMultiplies = 7e12;
  if (platform.device == Device::kCuda && !options.max_num_batched_tokens) {
    plan.pacing = Pacing::of(*plan.model, kPacedMultiplies);
    if (!plan.model->uses_host && plan.fits()) lengthen_steps(plan, budget);
  }
  if (!plan.context_is_required && plan.memory.longest_context > 0)
    plan.backend.limits.context = plan.memory.longest_context;
  return plan;
}

Plan make_plan(const std::filesystem::path& folder, const Platform& platform, EngineOptions options) {
  if (platform.device == Device::kCpu && options.offload_bytes > 0)
    notice("--cpu-offload-gb has no effect, since the whole model runs on the CPU");
  Plan plan = checked_plan(folder, platform, std::move(options));
  for (const std::string& text : plan.notices) notice("{}", text);
  return plan;
}

void check_plan_without_weights(const std::filesystem::path& folder, const Platform& platform, EngineOptions options) {
  options.weights_to_come = true;
  options.checkpoint.dummy = true;
  options.speculation.dummy_weights = true;
  if (const Plan plan = checked_plan(folder, platform, std::move(options)); plan.shortage) throw Error(*plan.shortage);
}

}  // namespace nybble
