#pragma once

// The reader of tokenizer.json, for Tokenizer::load().

#include <filesystem>

#include "text/tokenizer/definition.h"
#include "text/tokenizer/tokenizer_settings.h"

namespace nybble {

// Reads the file of the `tokenizers` library, and refuses by name whatever is not BPE.
// Its truncation and padding are left over from the last use before saving; like transformers, we ignore them.
TokenizerDefinition read_tokenizer_json(const std::filesystem::path& path, const TokenizerSettings& beside);

}  // namespace nybble
