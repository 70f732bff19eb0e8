#pragma once

// Recognizes what people give as MODEL that is no Hugging Face checkpoint, such as a GGUF file, an adapter or a URL, so
// that the error names it. ModelOptions::fetch() calls these.

#include <string>

namespace nybble::options {

// Fails if `model` is a file or a folder of a known wrong kind. Without `needs_weights`, a config.json is enough.
void refuse_wrong_path(const std::string& model, bool needs_weights);

// What a name that the hub could not resolve seems to be, as a clause for the error; empty if that is not clear.
std::string hint_for_name(const std::string& model);

}  // namespace nybble::options
