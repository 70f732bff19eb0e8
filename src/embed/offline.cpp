#include "embed/offline.h"

#include "base/json_value.h"
#include "server/conversation.h"
#include "server/token_texts.h"

namespace nybble::embed {
namespace {

using namespace server;

// The fields of vLLM's RequestOutput.
class OfflineWriter : public ProtocolWriter {
 public:
  OfflineWriter(const ServedModel& model, const Setting& body, Json prompt)
      : texts_(model, body), prompt_(std::move(prompt)), has_prompt_logprobs_(body["prompt_logprobs"]) {}

  std::string progress(const Reply& /*reply*/, int /*choice*/, const ReplyText& /*added*/) override { return {}; }
  std::string closing(const Reply& /*reply*/) override { return {}; }

  Json whole(const Reply& reply) override {
    Json outputs = Json::array();
    for (const Choice& choice : reply.choices) {
      Json logprobs;
      for (const TokenScores& scores : choice.scores) logprobs.push_back(texts_.ranked_logprobs(scores));
      outputs.push_back({{"text", choice.text.answer},
                         {"token_ids", choice.tokens},
                         {"logprobs", std::move(logprobs)},
                         {"finish_reason", choice.finish_reason()},
                         {"stop_reason", choice.stop_reason()}});
    }
    const Choice& first = reply.choices.front();
    return {{"prompt", prompt_},
            {"prompt_token_ids", first.prompt->tokens},
            {"prompt_logprobs", has_prompt_logprobs_ ? texts_.prompt_logprobs(first) : Json()},
            {"num_cached_tokens", first.cached_tokens},
            {"outputs", std::move(outputs)}};
  }

 private:
  TokenTexts texts_;
  Json prompt_;
  bool has_prompt_logprobs_;
};

std::vector<PromptInput> read_prompt(const ServedModel& model, const Setting& body) {
  if (!body["messages"]) return read_prompts(model, body["prompt"], true);
  if (!body["template"]) return read_conversation(model, body).prompts;
  model.require_tokenizer();
  return read_conversation(model, body, ChatTemplate::load(model.tokenizer_folder, body["template"].as<std::string>()))
      .prompts;
}

}  // namespace

Job read_offline(const ServedModel& model, const Setting& body) {
  JobSpec spec{.prompts = read_prompt(model, body),
               .default_max_tokens = body["max_tokens"].optional<int>(),
               .logprobs = read_logprobs(model, body["logprobs"]),
               .prompt_logprobs = read_logprobs(model, body["prompt_logprobs"])};
  if (spec.prompts.size() != 1) body["prompt"].reject("must be one text, or one list of token ids");
  Json prompt = body["prompt"].is_string() ? body["prompt"].json() : Json();
  if (body["messages"]) prompt = model.decode(spec.prompts.front().tokens);
  const std::optional<int> max_tokens = spec.default_max_tokens;
  Job job = make_job(model, body, std::move(spec));
  // Here the model's generation_config.json is a default, and no cap.
  for (Request& request : job.requests) request.sampling.max_tokens = max_tokens;
  job.writer = std::make_unique<OfflineWriter>(model, body, std::move(prompt));
  return job;
}

}  // namespace nybble::embed
