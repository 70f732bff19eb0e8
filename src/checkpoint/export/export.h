#pragma once

// Saves a quantized model as a new checkpoint, for `nybble quantize`.

#include <atomic>
#include <filesystem>

#include "checkpoint/export/spelling.h"

namespace nybble {

// Writes the checkpoint in `source` again, with these modules in place of their float weights, a few rows at a time.
// `target` appears only once it is complete, and must not hold anything. Returns the bytes of its tensors.
uint64_t export_checkpoint(const std::filesystem::path& source, const Setting& config, QuantizedModules modules,
                           const std::filesystem::path& target, int threads, const std::atomic<bool>& interrupted);

}  // namespace nybble
