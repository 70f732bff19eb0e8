#include "tools/calibration/evaluate.h"

#include "backends/registry/registry.h"
#include "base/error.h"

namespace nybble {

Plan plan_scoring(const std::filesystem::path& folder, EngineOptions options, const Sequences& text) {
  options.scores = true;
  options.longest_sequence = longest_of(text);
  return make_plan(folder, detect_platform("cpu"), options);
}

void score_all(Engine& engine, const Sequences& text, LogitsReader read) {
  int count = 0;
  for (const std::vector<int32_t>& tokens : text) {
    engine.add({.prompt = tokens, .score = [&](int position, std::span<const float> logits) {
                  const bool is_last = position + 1 == std::ssize(tokens);
                  read(count++, logits, is_last ? std::nullopt : std::optional(tokens[position + 1]));
                }});
    while (engine.busy()) {
      for (const Output& output : engine.step()) {
        if (output.finish == Finish::kError) throw Error(output.error);
      }
    }
  }
}

Divergence evaluate(const std::filesystem::path& written, const std::filesystem::path& source,
                    const EngineOptions& floats, const Sequences& text, bool fp8_kv) {
  const auto score = [&](const std::filesystem::path& folder, const EngineOptions& options, LogitsReader read) {
    Engine engine(plan_scoring(folder, options, text));
    score_all(engine, text, read);
  };
  StoredLogits stored;
  EngineOptions own = floats;
  own.checkpoint.config_overrides.clear();
  own.checkpoint.fp8_kv = fp8_kv;
  score(written, own,
        [&](int position, std::span<const float> logits, std::optional<int32_t>) { stored.add(position, logits); });
  score(source, floats, [&](int position, std::span<const float> logits, std::optional<int32_t> next_token) {
    stored.compare(position, logits, next_token);
  });
  return stored.take_divergence();
}

}  // namespace nybble
