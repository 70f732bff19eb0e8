#include "serving/pooling_request.h"

#include <cmath>
#include <numeric>

#include "base/interruption.h"
#include "serving/generation_request.h"

namespace nybble {
namespace {

// vLLM's templates read an instruction as a variable, and those of sentence-transformers as a system message.
PromptInput prompt_by_template(const ServedModel& model, std::vector<Message> messages, const PromptStyle& style) {
  Conversation conversation{.messages = std::move(messages)};
  for (const auto& [key, value] : model.pooling->template_variables.entries())
    conversation.variables[key] = value.json();
  conversation.variables.update(style.variables);
  conversation.opens_reply = conversation.variables.value("add_generation_prompt", Json()) == true;
  if (!style.instruction.empty() && model.require_template().reads("instruction")) {
    conversation.variables.emplace("instruction", style.instruction);
  } else if (!style.instruction.empty()) {
    conversation.messages.insert(conversation.messages.begin(), {"system", style.instruction});
  }
  return render_conversation(model, std::move(conversation));
}

}  // namespace

const Pooling& require_pooling(const ServedModel& model) {
  if (!model.pooling) fail("this model generates text; for embeddings or scores, start it with --runner pooling");
  return *model.pooling;
}

PromptInput prompt_of_text(const ServedModel& model, const std::string& text, const PromptStyle& style) {
  if (require_pooling(model).uses_template) return prompt_by_template(model, {{"user", text}}, style);
  return {model.require_tokenizer().encode(style.instruction + text, style.adds_special_tokens)};
}

PromptInput prompt_of_pair(const ServedModel& model, const std::string& query, const std::string& document,
                           const PromptStyle& style) {
  const Pooling& pooling = require_pooling(model);
  if (pooling.uses_template) return prompt_by_template(model, {{"query", query}, {"document", document}}, style);
  if (pooling.joins_pair) return prompt_of_text(model, query + document, style);
  PromptInput prompt = prompt_of_text(model, query, style);
  const std::vector<int32_t> second = model.require_tokenizer().encode(document, style.adds_special_tokens);
  prompt.tokens.insert(prompt.tokens.end(), second.begin(), second.end());
  return prompt;
}

Job make_pooling_job(const ServedModel& model, const PoolingRequest& request, std::unique_ptr<ProtocolWriter> writer) {
  constexpr uint64_t kOwnBytes = 4096;
  constexpr uint64_t kTokenBytes = 16;
  constexpr uint64_t kValueBytes = 32;  // its sum, its float and its text
  const Pool pool = require_pooling(model).takes_mean ? Pool::kMean : Pool::kLast;
  if (request.count > kMaxChoicesOfRequest) fail("a request may have {} inputs", kMaxChoicesOfRequest);
  Job job{
      .writer = std::move(writer), .memory = MemoryClaim(model.request_memory), .id = request.id, .prompt_only = true};
  uint64_t bytes = request.echoed_bytes;
  size_t tokens = 0;
  for (int index = 0; index < request.count; ++index) {
    Interruption::check();
    PromptInput prompt = request.prompt(index);
    Truncation truncation = request.truncation;
    truncation.kept_at_end = static_cast<int>(prompt.reply_opening.size());
    fit_prompt(model, truncation, 0, prompt);
    tokens += prompt.tokens.size();
    if (tokens > kMaxPromptTokens) fail("a request may have {} tokens over all its inputs", kMaxPromptTokens);
    bytes += kOwnBytes + kTokenBytes * prompt.tokens.size() + kValueBytes * model.pooled_width;
    for (const MediaSpan& span : prompt.media) bytes += span.input->bytes();
    job.memory.resize(bytes, "the inputs and outputs of the request");
    job.requests.push_back({.prompt = prompt.tokens,
                            .cache_salt = std::hash<std::string>()(request.cache_salt),
                            .media = prompt.media,
                            .pool = pool});
    job.requests.back().validate(model.limits);
    job.prompts.push_back(std::make_shared<const PromptInput>(std::move(prompt)));
  }
  job.adapt(request.adapter);
  return job;
}

std::vector<float> embedding_of(std::span<const float> pooled, int dimensions, bool normalizes) {
  constexpr double kShortest = 1e-12;  // as in PyTorch
  std::vector<float> values(pooled.begin(), dimensions > 0 ? pooled.begin() + dimensions : pooled.end());
  if (!normalizes) return values;
  const double length = std::sqrt(
      std::inner_product(values.begin(), values.end(), values.begin(), 0.0, std::plus(), std::multiplies<double>()));
  for (float& value : values) value = static_cast<float>(value / std::max(length, kShortest));
  return values;
}

double score_of(std::span<const float> logits, bool takes_sigmoid) {
  const double logit = double{logits.back()} - (logits.size() > 1 ? logits.front() : 0);
  return takes_sigmoid ? 1 / (1 + std::exp(-logit)) : logit;
}

}  // namespace nybble
