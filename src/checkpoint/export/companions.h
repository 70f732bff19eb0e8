#pragma once

// Chooses the files that export_checkpoint() copies beside the new weights. Its output is usually published, and its
// source is often a working folder with keys and training data, so only files that are known to be a model's are taken.

#include <filesystem>
#include <string>
#include <vector>

namespace nybble {

// Copies the tokenizer, templates, processor and generation configs, the code that they or config.json name, the
// licence and the model card. Returns the names of the files that stay behind, but for weights and hidden files.
std::vector<std::string> copy_companions(const std::filesystem::path& source, const std::filesystem::path& target);

}  // namespace nybble
