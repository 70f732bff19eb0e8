#pragma once

// The files that list tokens by rank, as tiktoken has them. Tokenizer::load() picks the reader.

#include <filesystem>

#include "base/json.h"
#include "text/tokenizer/definition.h"

namespace nybble {

// Reads Kimi's tokenizer: a file of `base64 rank` lines, and the special tokens that tokenizer_config.json names.
TokenizerDefinition read_tiktoken_model(const std::filesystem::path& path, const Setting& tokenizer_config);

// Reads Mistral's tekken.json: the special tokens have the first ids, and the ranks follow.
TokenizerDefinition read_tekken(const std::filesystem::path& path);

}  // namespace nybble
