#pragma once

// Reads a LoRA adapter as PEFT saves it. The server calls it at start-up, and Python for each LoRARequest.

#include <filesystem>

#include "formats/adapter.h"

namespace nybble {

// Fails on any tensor or setting that the model cannot apply. Nothing of the files is kept open.
Adapter read_peft_adapter(const std::filesystem::path& folder, const AdapterLimits& limits);

}  // namespace nybble
