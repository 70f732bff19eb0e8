#include "engine/encoder_plan.h"

#include <algorithm>
#include <set>

#include "engine/plan.h"

namespace nybble {
namespace {

// Attention over a picture takes the square of its patches, and without tensor cores a photograph at its own size would
// take many minutes.
constexpr int kUsualTokensWithoutCuda = 2048;

Setting processor_overrides(const MediaOptions& media) {
  return media.processor_kwargs.empty() ? Setting() : Setting::parse(media.processor_kwargs, "--mm-processor-kwargs");
}

EncoderPlan plan_encoder(EncoderProgram encoder, const Platform& platform, const EngineOptions& options, int rank) {
  const EncoderLimits limits = encoder.layout.processor->limits;
  Placement placement;
  if (options.media.shards_encoders)
    placement = {.rank = {rank, options.ranks.count}, .is_alone = options.ranks.leader_alone};
  EncoderPlan plan{.model = std::make_unique<Model>(std::move(encoder.program), placement),
                   .layout = std::move(encoder.layout)};
  plan.backend = {.threads = options.threads,
                  .arithmetic = options.arithmetic,
                  .limits = {.rows = limits.rows, .sequences = limits.spans, .context = limits.rows},
                  .dummy_weights = options.checkpoint.dummy,
                  .replays_steps = false};
  plan.buffers = plan.backend.limits;
  plan.buffers.outputs = limits.rows / plan.layout.rows_a_token;
  plan.pages = limits.rows / kPageTokens + limits.spans;

  // A kernel that the user names is meant for the language model.
  KernelOverrides overrides{.disabled = options.kernels.disabled};
  if (options.kernels.linear == kEmulation) overrides.linear = kEmulation;
  if (options.kernels.attention == kEmulation) overrides.attention = kEmulation;
  select_kernels(*plan.model, platform, options.arithmetic, overrides);
  choose_tiles(*plan.model, platform, options);
  plan.bytes = plan.model->activation_bytes(plan.buffers, platform.activation_type());
  for (const LinearSlot& slot : plan.model->linears) plan.bytes += slot.selection.bytes;
  for (const AttentionSlot& slot : plan.model->attentions) plan.bytes += slot.selection.bytes * plan.pages;
  for (const OpSlot& slot : plan.model->ops) plan.bytes += sizeof(float) * slot.problem.op->constants().size();
  return plan;
}

}  // namespace

std::optional<Towers> wanted_towers(const std::filesystem::path& folder, const Platform& platform,
                                    const EngineOptions& options) {
  const MediaOptions& media = options.media;
  if (!media.is_wanted) return std::nullopt;
  if (media.language_model_only) return Towers{.why_skipped = "--language-model-only is set"};
  if (media.lacks_memory) return Towers{.why_skipped = "memory is short"};
  const Setting joint = Setting::load_if_present(folder / "processor_config.json");
  const Setting apart = Setting::load_if_present(folder / "preprocessor_config.json");
  const auto settings = [&](const char* part, int count) -> std::optional<ProcessorSettings> {
    if (count == 0 || !(joint[part] | apart)) return std::nullopt;
    return {{joint[part] | apart, processor_overrides(media),
             platform.device == Device::kCuda ? media.max_tokens : kUsualTokensWithoutCuda,
             std::min(media.max_tokens, options.max_model_len.value_or(media.max_tokens))}};
  };
  Towers towers{settings("image_processor", media.max_images), settings("feature_extractor", media.max_sounds)};
  if (media.max_images == 0 || media.max_sounds == 0) towers.why_skipped += ", or --limit-mm-per-prompt is 0 for it";
  if (!apart && !joint["image_processor"]) towers.why_skipped = "there is no preprocessor_config.json";
  return towers;
}

std::vector<EncoderPlan> plan_encoders(Towers towers, const Platform& platform, const EngineOptions& options, int rank,
                                       std::vector<std::string>& notices) {
  std::vector<EncoderPlan> plans;
  std::set<std::string> keys;
  for (EncoderProgram& encoder : towers.encoders) {
    for (const std::string& key : encoder.layout.processor->keys()) keys.insert(key);
    plans.push_back(plan_encoder(std::move(encoder), platform, options, rank));
  }
  for (const auto& [key, value] : processor_overrides(options.media).entries()) {
    if (!keys.contains(key))
      notices.push_back(fmt::format("ignoring '{:.40}' in --mm-processor-kwargs, which no encoder here reads", key));
  }
  return plans;
}

}  // namespace nybble
