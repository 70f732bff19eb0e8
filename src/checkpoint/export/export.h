#pragma once

// Saves a quantized model as a new checkpoint, for `nybble quantize`.

#include <atomic>
#include <filesystem>

#include "checkpoint/export/spelling.h"

namespace nybble {

struct ExportSize {
  uint64_t bytes = 0;    // of the tensors that were written
  uint64_t weights = 0;  // in the source's
};

// Writes the checkpoint in `source` again, with these modules in place of their float weights, a few rows at a time.
// `target` appears only once it is complete, and must not hold anything.
ExportSize export_checkpoint(const std::filesystem::path& source, const Setting& config, QuantizedModules modules,
                             const Additions& additions, const std::filesystem::path& target, int threads,
                             const std::atomic<bool>& interrupted);

}  // namespace nybble
