#include "tools/verify/verify.h"

#include <algorithm>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/interruption.h"
#include "engine/engine.h"

namespace nybble {
namespace {

constexpr int kDefaultTokens = 2048;
constexpr int kOpeningTokens = 64;
constexpr int kChunkTokens = 24;
// In nats: what another order of additions may do to a model in bf16.
constexpr double kBf16Divergence = 0.02;

// A request that the engine ended with an error.
class ModelFailure : public Error {
  using Error::Error;
};

std::vector<int32_t> run(Engine& engine, Request request) {
  std::vector<int32_t> tokens = request.prompt;
  engine.add(std::move(request));
  while (engine.busy()) {
    for (const Output& output : engine.step()) {
      if (output.finish == Finish::kError) throw ModelFailure(output.error);
      if (output.token) tokens.push_back(*output.token);
    }
  }
  return tokens;
}

// Also keeps the prefill's logits in `kept`, if that is given.
Divergence compare_with_prefill(Engine& reference, const std::vector<int32_t>& tokens, StoredLogits& stored,
                                StoredLogits* kept = nullptr, int max_rows = std::numeric_limits<int>::max()) {
  run(reference, {.prompt = tokens,
                  .score =
                      [&](int position, std::span<const float> logits) {
                        stored.compare(
                            position, logits,
                            position + 1 < std::ssize(tokens) ? std::optional(tokens[position + 1]) : std::nullopt);
                        if (kept != nullptr) kept->add(position, logits);
                      },
                  .max_rows = max_rows});
  return stored.take_divergence();
}

// Each runs once on noise, and its layers are then checked as the language model's are.
std::vector<LayerCheck> check_encoders(const std::filesystem::path& folder, const Platform& platform,
                                       EngineOptions options, const KernelLoader& loader) {
  options.media.is_wanted = true;
  options.ranks.leader_alone = true;
  options.media.max_tokens = kOpeningTokens;
  options.kernels = resolve_overrides(kernel_table(), options.kernels);
  std::vector<LayerCheck> checks;
  for (EncoderPlan& encoder : describe_rank(folder, platform, options, 0).encoders) {
    const std::shared_ptr<const EncoderInput> input = encoder.layout.processor->sample();
    if (input->tokens < 2) continue;
    const BackendOptions backend = encoder.backend;
    Recording recording;
    {
      EncoderRunner runner(std::move(encoder), platform,
                           RecordingLoader(loader, std::min(kOpeningTokens, input->tokens), recording));
      runner.start(input);
      for (int stage = 0; stage < runner.stages(); ++stage) {
        Interruption::check();
        runner.run(stage);
      }
      runner.collect();
    }
    std::ranges::copy(check_layers(recording, platform, backend, loader), std::back_inserter(checks));
  }
  return checks;
}

bool rounds_activations(const Model& model) {
  return std::ranges::any_of(
      model.linears, [](const LinearSlot& slot) { return slot.grouped.problem().scheme.activations.has_value(); });
}

}  // namespace

Verification verify_model(const std::filesystem::path& folder, const Platform& platform, EngineOptions engine_options,
                          const VerifyOptions& options, const KernelLoader& loader) {
  if (engine_options.offload_bytes > 0) fail("verify checks the kernels of one device; leave out --cpu-offload-gb");
  if (engine_options.ranks.under_mpirun) fail("verify runs on one machine, so not under mpirun");
  engine_options.speculation = {};
  // The opening must be one step, and a prefill.
  if (auto& rows = engine_options.max_num_batched_tokens) rows = std::max(*rows, kOpeningTokens);
  engine_options.scores = true;
  int length = options.tokens
                   ? *options.tokens
                   : std::min(kDefaultTokens, make_plan(folder, platform, engine_options).backend.limits.context);
  if (!options.continues) length = std::min<int>(length, options.text.size());
  if (length < 4) fail("{} tokens are too few to verify a model; 4 are needed", length);
  engine_options.longest_sequence = length;
  Plan plan = make_plan(folder, platform, engine_options);
  const BackendOptions backend = plan.backend;

  std::optional<Plan> float_plan;
  if (options.against) {
    EngineOptions floats = engine_options;
    floats.checkpoint = {.config_overrides = floats.checkpoint.config_overrides, .dummy = floats.checkpoint.dummy};
    floats.kernels = {};
    float_plan = make_plan(*options.against, platform, floats);
    if (float_plan->model->main.vocabulary != plan.model->main.vocabulary) {
      fail("--against names a model with a vocabulary of {}, not {}", float_plan->model->main.vocabulary,
           plan.model->main.vocabulary);
    }
  }

  std::vector<int32_t> tokens = options.text;
  for (int i = 0; options.text.empty() && i < kOpeningTokens; ++i)
    tokens.push_back(random_bits(1, i) % plan.model->main.vocabulary);
  tokens.resize(std::min<size_t>(tokens.size(), options.continues ? std::min(kOpeningTokens, length / 2) : length));
  const int opening = std::min<int>(kOpeningTokens, tokens.size());

  const bool same_bits = plan.is_batch_invariant();
  Verification result{.decode_tolerance = same_bits ? 0 : kBf16Divergence};
  std::optional<StoredLogits> prefilled;
  const bool rounds = rounds_activations(*plan.model) || engine_options.checkpoint.fp8_kv;
  if (!same_bits && (rounds || plan.model->has_experts())) prefilled.emplace();
  Recording recording;
  for (const RouterSlot& slot : plan.model->routers) {
    if (slot.routing.scoring != Scoring::kEveryExpert) recording.routers.emplace_back(slot.module, slot.routing);
  }
  StoredLogits decoded;
  try {
    Engine engine(std::move(plan), RecordingLoader(loader, opening, recording));
    run(engine, {.prompt = {tokens.begin(), tokens.begin() + opening}, .score = [](int, std::span<const float>) {}});
    const auto store = [&](int position, std::span<const float> logits) { decoded.add(position, logits); };
    tokens = options.continues ? run(engine, {.prompt = tokens, .sampling = {.seed = 1}, .watch = store})
                               : run(engine, {.prompt = tokens, .score = store, .max_rows = 1});
    result.decode = compare_with_prefill(engine, tokens, decoded, prefilled ? &*prefilled : nullptr);
    if (prefilled && !rounds) {
      // The noise of bf16 flips close choices of experts, and one flip leads to more. A prefill in chunks shows how far
      // that goes in this model, with other orders of addition but none of the decode's own kernels.
      result.decode_tolerance +=
          2 * compare_with_prefill(engine, tokens, *prefilled, nullptr, kChunkTokens).worst_quarter_kl;
    }
  } catch (const ModelFailure& failure) {
    result.failure = failure.what();
  }
  if (prefilled && rounds && result.decode) {
    // Rounding turns the noise of bf16 into flipped codes, until decode and prefill differ as two independent roundings
    // would: by twice what the rounding costs this model.
    engine_options.checkpoint.activations = "none";
    engine_options.checkpoint.fp8_kv = false;
    Engine unrounded(make_plan(folder, platform, engine_options));
    result.decode_tolerance += 2 * compare_with_prefill(unrounded, tokens, *prefilled).worst_quarter_kl;
  }
  result.layers = check_layers(recording, platform, backend, loader);
  std::ranges::copy(check_encoders(folder, platform, engine_options, loader), std::back_inserter(result.layers));
  sort_worst_first(result.layers);
  if (float_plan && result.decode) {
    Engine engine(std::move(*float_plan));
    result.quantization = compare_with_prefill(engine, tokens, decoded);
  }
  return result;
}

}  // namespace nybble
