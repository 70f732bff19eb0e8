#include "embed/offline.h"

#include "base/json_value.h"
#include "server/protocols/chat_fields.h"
#include "server/protocols/choices_writer.h"
#include "server/protocols/request_fields.h"
#include "server/protocols/token_texts.h"

namespace nybble::embed {
namespace {

using namespace server;

// The fields of vLLM's RequestOutput.
class OfflineWriter : public ProtocolWriter {
 public:
  OfflineWriter(const ServedModel& model, const Setting& body, Json prompt)
      : texts_(model, body),
        prompt_(std::move(prompt)),
        has_prompt_logprobs_(body["prompt_logprobs"]),
        lists_tokens_(!body["logprob_token_ids"].json().empty()) {}

  void score_prompt(const Choice& choice, const TokenScores& scores) override {
    prompt_logprobs_.add(texts_, choice, scores);
  }

  SharedText progress(const Reply& /*reply*/, const Progress& progress) override {
    for (const TokenScores& scores : progress.scores)
      logprobs_[progress.index].add(texts_.ranked_logprobs(scores, lists_tokens_));
    return {};
  }

  SharedText closing(const Reply& /*reply*/) override { return {}; }

  SharedText whole(const Reply& reply) override {
    JsonList outputs;
    for (int index = 0; index < std::ssize(reply.choices); ++index) {
      const Choice& choice = reply.choices[index];
      outputs.join(
          object_text({{"text", choice.text.answer},
                       {"token_ids", choice.tokens},
                       {"finish_reason", finish_reason(choice)},
                       {"stop_reason", stop_reason(choice)}},
                      {{"logprobs", logprobs_[index].empty() ? SharedText("null") : logprobs_[index].text()}}));
    }
    const Choice& first = reply.choices.front();
    return object_text(
        {{"prompt", prompt_}, {"prompt_token_ids", first.prompt->tokens}, {"num_cached_tokens", first.cached_tokens}},
        {{"prompt_logprobs", has_prompt_logprobs_ ? prompt_logprobs_.text(first) : SharedText("null")},
         {"outputs", outputs.text()}});
  }

 private:
  TokenTexts texts_;
  Json prompt_;
  bool has_prompt_logprobs_;
  bool lists_tokens_;
  PromptLogprobs prompt_logprobs_;
  std::map<int, JsonList> logprobs_;  // by choice
};

std::vector<PromptInput> read_prompt(const ServedModel& model, const Setting& body) {
  if (!body["messages"]) return read_prompts(model, body["prompt"], true);
  Conversation conversation = read_conversation(model, body);
  std::optional<ChatTemplate> own;
  if (body["template"]) own = ChatTemplate::load(model.tokenizer_folder, body["template"].as<std::string>());
  if (own) conversation.chat_template = &*own;
  return {render_conversation(model, std::move(conversation))};
}

}  // namespace

Job read_offline(const ServedModel& model, const Setting& body) {
  GenerationRequest request = read_completion_fields(model, body);
  request.stopping.max_tokens = body["max_tokens"].value_or(model.limits.context);
  request.stopping.may_end_early = true;
  Reporting& reporting = request.reporting;
  reporting.logprobs = read_logprobs(model, body["logprobs"]);
  reporting.prompt_logprobs = read_logprobs(model, body["prompt_logprobs"]);
  // Here the tokens that are listed are scored even where `logprobs` is unset.
  if (!reporting.logprobs && !reporting.scored_tokens.empty()) reporting.logprobs = 0;

  std::vector<PromptInput> prompts = read_prompt(model, body);
  if (prompts.size() != 1) body["prompt"].reject("must be one text, or one list of token ids");
  Json prompt = body["prompt"].is_string() ? body["prompt"].json() : Json();
  if (body["messages"]) prompt = model.decode(prompts.front().tokens);
  request.input = std::move(prompts);
  return make_job(model, std::move(request), std::make_unique<OfflineWriter>(model, body, std::move(prompt)));
}

}  // namespace nybble::embed
