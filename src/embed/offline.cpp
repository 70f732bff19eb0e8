#include "embed/offline.h"

#include "base/json_value.h"
#include "serving/conversation.h"
#include "serving/token_texts.h"

namespace nybble::embed {
namespace {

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
                       {"finish_reason", choice.finish_reason()},
                       {"stop_reason", choice.stop_reason()}},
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
  if (!body["template"]) return read_conversation(model, body).prompts;
  model.require_tokenizer();
  return read_conversation(model, body, ChatTemplate::load(model.tokenizer_folder, body["template"].as<std::string>()))
      .prompts;
}

}  // namespace

Job read_offline(const ServedModel& model, const Setting& body) {
  JobSpec spec{.prompts = read_prompt(model, body),
               .max_tokens = body["max_tokens"].value_or(model.limits.context),
               .may_end_early = true,
               .logprobs = read_logprobs(model, body["logprobs"]),
               .prompt_logprobs = read_logprobs(model, body["prompt_logprobs"])};
  if (spec.prompts.size() != 1) body["prompt"].reject("must be one text, or one list of token ids");
  Json prompt = body["prompt"].is_string() ? body["prompt"].json() : Json();
  if (body["messages"]) prompt = model.decode(spec.prompts.front().tokens);
  // Here the tokens that are listed are scored even where `logprobs` is unset.
  if (!spec.logprobs && !body["logprob_token_ids"].json().empty()) spec.logprobs = 0;
  Job job = make_job(model, body, std::move(spec));
  job.writer = std::make_unique<OfflineWriter>(model, body, std::move(prompt));
  return job;
}

}  // namespace nybble::embed
