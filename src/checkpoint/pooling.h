#pragma once

// What makes a decoder an embedding model or a reranker: sentence-transformers' files, the architecture's name, and
// vLLM's flags and overrides. The Checkpoint reads it, the Decoder ends its program by it, and serving/ makes the
// prompts and finishes the outputs by it.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace nybble {

struct PoolingOptions {
  std::string runner = "generate";  // --runner; auto goes by the model's files
  std::string convert = "auto";     // --convert
  std::string config;               // --pooler-config
};

struct Pooling {
  enum class Task { kEmbed, kScore };

  Task task = Task::kEmbed;
  bool takes_mean = false;              // of all tokens' states, and not the last token's
  bool activates = true;                // an embedding is normalized, and a score goes through a sigmoid
  int dimensions = 0;                   // that are kept of an embedding; 0 for all
  std::vector<int> allowed_dimensions;  // if the config lists any

  // A score is the logit of the last of these tokens, less that of any first. With none, the model has a `score` layer.
  std::vector<int32_t> label_tokens;
  std::vector<std::string> label_names;  // where a tokenizer has yet to find them

  bool uses_template = false;  // texts go through the chat template
  Setting template_variables;
  bool joins_pair = false;  // without a template, a query and a document are tokenized as one text
  Setting prompts;          // by name; one goes before the text, or with a template is the system message
  std::string default_prompt;
};

// Nothing for a model that generates.
std::optional<Pooling> read_pooling(const std::filesystem::path& folder, const Setting& config,
                                    const PoolingOptions& options);

// The files that a folder's modules.json leads to, for the download.
std::vector<std::string> pooling_files(const std::filesystem::path& folder);

}  // namespace nybble
