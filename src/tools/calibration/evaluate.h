#pragma once

// Measures what `nybble quantize` has written against its source, and scores text for sensitivity.cpp.

#include "engine/engine.h"
#include "tools/calibration/texts.h"
#include "tools/verify/stored_logits.h"

namespace nybble {

// Positions run on from one sequence to the next.
using LogitsReader = FunctionRef<void(int position, std::span<const float> logits, std::optional<int32_t> next_token)>;

// For an engine on the CPU that can score this text.
Plan plan_scoring(const std::filesystem::path& folder, EngineOptions options, const Sequences& text);
void score_all(Engine& engine, const Sequences& text, LogitsReader read);

// Runs one model after the other on the CPU, each as it is loaded by default, but for the written one's cache under
// `fp8_kv`. `floats` are the source's options.
Divergence evaluate(const std::filesystem::path& written, const std::filesystem::path& source,
                    const EngineOptions& floats, const Sequences& text, bool fp8_kv);

}  // namespace nybble
