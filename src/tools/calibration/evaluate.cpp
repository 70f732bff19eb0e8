#include "tools/calibration/evaluate.h"

#include "backends/registry/registry.h"
#include "base/error.h"
#include "engine/engine.h"

namespace nybble {
namespace {

// Positions run on from one sequence to the next.
using LogitsReader = FunctionRef<void(int position, std::span<const float> logits, std::optional<int32_t> next_token)>;

void score_all(const std::filesystem::path& folder, EngineOptions options, const Sequences& text, LogitsReader read) {
  options.scores = true;
  options.longest_sequence = longest_of(text);
  Engine engine(make_plan(folder, detect_platform("cpu"), options));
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

}  // namespace

Divergence evaluate(const std::filesystem::path& written, const std::filesystem::path& source,
                    const EngineOptions& floats, const Sequences& text, bool fp8_kv) {
  StoredLogits stored;
  EngineOptions own = floats;
  own.checkpoint.config_overrides.clear();
  own.checkpoint.fp8_kv = fp8_kv;
  score_all(written, own, text,
            [&](int position, std::span<const float> logits, std::optional<int32_t>) { stored.add(position, logits); });
  score_all(source, floats, text, [&](int position, std::span<const float> logits, std::optional<int32_t> next_token) {
    stored.compare(position, logits, next_token);
  });
  return stored.take_divergence();
}

}  // namespace nybble
