#pragma once

// Measures what `nybble quantize` has written against its source.

#include "engine/plan.h"
#include "tools/calibration/texts.h"
#include "tools/verify/stored_logits.h"

namespace nybble {

// Runs one model after the other on the CPU, each as it is loaded by default, but for the written one's cache under
// `fp8_kv`. `floats` are the source's options.
Divergence evaluate(const std::filesystem::path& written, const std::filesystem::path& source,
                    const EngineOptions& floats, const Sequences& text, bool fp8_kv);

}  // namespace nybble
