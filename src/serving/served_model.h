#pragma once

// The text side of a served model: its names, tokenizer, chat template, reply syntax, sampling defaults and limits.
// ServeSetup makes it at start-up, and the protocols and make_job() read it.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/pooling.h"
#include "engine/request.h"
#include "serving/attachments.h"
#include "serving/options.h"
#include "serving/request_memory.h"
#include "text/grammar/constraints.h"
#include "text/template/chat_template.h"
#include "text/tokenizer/tokenizer_settings.h"

namespace nybble {

struct Plan;

struct ServedAdapter {
  std::string name;
  std::string root;  // as it was given
  std::shared_ptr<const Adapter> weights;
};

// All that reading a request needs to know. It does not change, so any thread may use it.
struct ServedModel {
  // `given` is the model as the user named it, and `text_folder` holds its tokenizer.
  ServedModel(std::string given, const std::filesystem::path& folder, const std::filesystem::path& text_folder,
              const ServingOptions& options, const StepLimits& step_limits);

  // Takes what only the plan knows: its encoders, whether it pools, and its room for adapters.
  void adopt(const Plan& plan, const ServingOptions& options);

  // These fail with what the server would need.
  const Tokenizer& require_tokenizer() const;
  const ChatTemplate& require_template() const;
  // A served name, or the end of one that is a path, or an adapter's name, or nothing.
  void require_name(const std::string& asked) const;
  // Null for the base model.
  const ServedAdapter* find_adapter(const std::string& name) const;
  // Special tokens included.
  std::string decode(const std::vector<int32_t>& tokens) const;

  std::string root;
  std::filesystem::path tokenizer_folder;
  std::vector<std::string> names;
  StepLimits limits;
  int max_logprobs;
  std::shared_ptr<RequestMemory> request_memory;
  GenerationConfig generation;
  std::vector<int32_t> end_tokens;

  std::optional<Tokenizer> tokenizer;
  std::optional<ConstraintCompiler> constraints;
  std::optional<ChatTemplate> chat_template;
  std::string template_source;
  Setting template_defaults;
  TokenizerSettings tokenizer_settings;
  ReplySyntax syntax;
  ServedMedia media;
  std::optional<Pooling> pooling;
  int pooled_width = 0;
  AdapterLimits adapter_limits;
  std::vector<ServedAdapter> adapters;
};

}  // namespace nybble
