#include "serving/served_model.h"

#include <algorithm>

#include "base/files.h"
#include "base/interruption.h"
#include "base/log.h"
#include "base/machine.h"
#include "engine/plan.h"
#include "serving/conversation.h"
#include "serving/request_error.h"
#include "text/reply/choose_syntax.h"
#include "text/reply/end_tokens.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

Setting object_of_flag(const std::string& text, const char* flag) {
  return text.empty() ? Setting() : Setting::parse(text, flag);
}

// As in vLLM, a value with Jinja's marks in it is the template itself.
std::optional<ChatTemplate> read_template(const fs::path& folder, const std::string& flag) {
  if (flag.empty()) return ChatTemplate::load(folder);
  std::error_code too_long;
  const bool is_literal = flag.find_first_of("{}\n") != std::string::npos && !fs::exists(flag, too_long);
  return ChatTemplate::load(folder, is_literal ? flag : read_text_file(flag));
}

}  // namespace

ServedModel::ServedModel(std::string given, const fs::path& folder, const fs::path& text_folder,
                         const ServingOptions& options, const StepLimits& step_limits)
    : root(std::move(given)),
      tokenizer_folder(text_folder),
      names(options.served_names.empty() ? std::vector{root} : options.served_names),
      limits(step_limits),
      max_logprobs(options.max_logprobs),
      request_memory(std::make_shared<RequestMemory>(options.max_request_memory.value_or(usable_memory() / 4))),
      generation(GenerationConfig::load(folder, options.generation)),
      end_tokens(generation.end_tokens),
      template_defaults(object_of_flag(options.chat_template_kwargs, "--default-chat-template-kwargs")) {
  std::erase_if(generation.defaults.banned_tokens, [&](int32_t id) { return id < 0 || id >= limits.vocabulary; });
  require_template_variables(template_defaults);
  if (options.skip_tokenizer_init) return;
  const auto has = [&](const char* name) { return fs::exists(folder / name); };
  if (options.tokenizer.empty() && !has("tokenizer.json") && !has("tiktoken.model") && !has("tekken.json")) {
    notice("the model has no tokenizer.json, so prompts must be token ids; --tokenizer names another's");
    return;
  }
  tokenizer = Tokenizer::load(text_folder);
  constraints.emplace(*tokenizer, limits.vocabulary);
  end_tokens = nybble::end_tokens(*tokenizer, end_tokens);
  tokenizer_settings = TokenizerSettings::load(text_folder);
  chat_template = read_template(text_folder, options.chat_template);
  if (chat_template) template_source = chat_template->source();
  syntax = choose_syntax(*tokenizer, template_source, options.reasoning_parser, options.tool_call_parser);
}

void ServedModel::adopt(const Plan& plan, const ServingOptions& options) {
  media = ServedMedia::of(plan, options.media_access);
  adapter_limits = plan.model->adapter_limits;
  pooling = plan.pooling;
  if (!pooling) return;
  pooled_width = plan.model->main.logits.size();
  const bool embeds = pooling->task == Pooling::Task::kEmbed;
  if (embeds && pooling->dimensions > pooled_width)
    fail("{} dimensions are more than the {} of the model's embeddings", pooling->dimensions, pooled_width);
  // As in vLLM, the flag's template is for pairs, and for texts only if they come as messages.
  pooling->uses_template |= !embeds && !options.chat_template.empty();
}

const Tokenizer& ServedModel::require_tokenizer() const {
  if (!tokenizer) fail("this server has no tokenizer, so it takes and gives token ids alone");
  return *tokenizer;
}

const ChatTemplate& ServedModel::require_template() const {
  require_tokenizer();
  if (!chat_template) fail("the model has no chat template; start the server with --chat-template");
  return *chat_template;
}

void ServedModel::require_name(const std::string& asked) const {
  const auto matches = [&](std::string_view name) {
    if (name == asked) return true;
    if (name.ends_with('/')) name.remove_suffix(1);
    return name == asked || name.ends_with("/" + asked);
  };
  if (asked.empty() || std::ranges::any_of(names, matches) || find_adapter(asked) != nullptr) return;
  throw RequestError(RequestError::Kind::kUnknownModel,
                     fmt::format("The model `{:.200}` does not exist; this server has `{}`.", asked, names.front()));
}

const ServedAdapter* ServedModel::find_adapter(const std::string& name) const {
  const auto found = std::ranges::find(adapters, name, &ServedAdapter::name);
  return found == adapters.end() ? nullptr : &*found;
}

std::string ServedModel::decode(const std::vector<int32_t>& tokens) const {
  TextStream stream(require_tokenizer(), {}, false);
  std::string text;
  CheckEvery interruption;
  for (const int32_t token : tokens) {
    interruption.step();
    text += stream.push(token);
  }
  text += stream.finish();
  return tokenizer->strips_first_space() && text.starts_with(' ') ? text.substr(1) : text;
}

}  // namespace nybble
