#pragma once

#include <filesystem>

#include "base/json.h"
#include "text/tokenizer/definition.h"

namespace nybble {

// Reads Kimi's tokenizer: a file of `base64 rank` lines, and the special tokens that tokenizer_config.json names.
TokenizerDefinition read_tiktoken_model(const std::filesystem::path& path, const Setting& tokenizer_config);

}  // namespace nybble
