// POST /generate, as SGLang has it. Each event holds everything so far.

#include "base/json_value.h"
#include "server/job.h"

namespace nybble::server {
namespace {

constexpr int kDefaultMaxNewTokens = 128;

class GenerateWriter : public ProtocolWriter {
 public:
  GenerateWriter(const Setting& body, bool is_batch)
      : streams_(body["stream"].value_or(false)),
        has_logprobs_(body["return_logprob"].value_or(false)),
        is_batch_(is_batch) {}

  std::string progress(const Reply& reply, int choice, const ReplyText& /*added*/) override {
    if (!streams_) return {};
    Json object = state_of(reply, choice);
    if (is_batch_) object["index"] = choice;
    return event_of(object);
  }

  std::string closing(const Reply& /*reply*/) override { return std::string(kLastEvent); }

  Json whole(const Reply& reply) override {
    if (!is_batch_) return state_of(reply, 0);
    Json list = Json::array();
    for (int choice = 0; choice < std::ssize(reply.choices); ++choice) list.push_back(state_of(reply, choice));
    return list;
  }

 private:
  static Json triples_of(const std::vector<TokenScores>& scores, Json triples) {
    for (const TokenScores& own : scores) triples.push_back({own.chosen.logprob, own.chosen.token, nullptr});
    return triples;
  }

  Json state_of(const Reply& reply, int index) const {
    const Choice& choice = reply.choices[index];
    Json finish;
    if (choice.finish == Finish::kLength) finish = {{"type", "length"}, {"length", choice.tokens.size()}};
    if (choice.finish == Finish::kStop)
      finish = {{"type", "stop"},
                {"matched", choice.stop_string.empty() ? Json(choice.tokens.back()) : Json(choice.stop_string)}};
    Json meta = {{"id", reply.id},
                 {"finish_reason", finish},
                 {"prompt_tokens", choice.prompt->tokens.size()},
                 {"completion_tokens", choice.tokens.size()},
                 {"cached_tokens", choice.cached_tokens}};
    if (has_logprobs_) meta["output_token_logprobs"] = triples_of(choice.scores, Json::array());
    if (!choice.prompt_scores.empty())
      meta["input_token_logprobs"] =
          triples_of(choice.prompt_scores, Json::array({{nullptr, choice.prompt->tokens.front(), nullptr}}));
    Json object = {{"text", choice.text.answer}, {"meta_info", std::move(meta)}};
    // In every event they would cost more than the token did.
    if (choice.finished() || choice.text.answer.empty()) object["output_ids"] = choice.tokens;
    return object;
  }

  bool streams_;
  bool has_logprobs_;
  bool is_batch_;
};

}  // namespace

Job read_generate(const ServedModel& model, const Setting& body) {
  const Setting params = body["sampling_params"];
  for (const Setting& field : {params["regex"], params["ebnf"], params["structural_tag"], body["image_data"],
                               body["audio_data"], body["video_data"], body["input_embeds"], body["lora_path"]}) {
    if (!field.json().empty()) field.reject("is not supported");
  }
  if (body["top_logprobs_num"].value_or(0) != 0)
    body["top_logprobs_num"].reject("is supported as logprobs on /v1/completions");
  const int first_scored = body["logprob_start_len"].value_or(-1);
  if (first_scored > 0) body["logprob_start_len"].reject("must be 0 or -1");

  const Setting prompt = body["text"] | body["input_ids"];
  JobSpec spec{.prompts = read_prompts(model, prompt, true),
               .max_tokens = params["max_new_tokens"].optional<int>(),
               .default_max_tokens = kDefaultMaxNewTokens};
  if (body["return_logprob"].value_or(false)) spec.logprobs = 0;
  if (spec.logprobs && first_scored == 0) spec.prompt_logprobs = 0;
  const Setting renamed({{"stream", body["stream"].json()},
                         {"min_tokens", params["min_new_tokens"].json()},
                         {"seed", params["sampling_seed"].json()},
                         {"guided_json", params["json_schema"].json()},
                         {"include_stop_str_in_output", params["no_stop_trim"].json()}},
                        "the request");
  Job job = make_job(model, params.over(renamed), std::move(spec));
  job.writer = std::make_unique<GenerateWriter>(
      body, job.requests.size() > 1 || (prompt.is_array() && !prompt.json().front().is_number()));
  return job;
}

}  // namespace nybble::server
