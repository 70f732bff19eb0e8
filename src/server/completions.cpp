// POST /v1/completions

#include <algorithm>

#include "base/json_value.h"
#include "server/choices_writer.h"
#include "server/job.h"

namespace nybble::server {
namespace {

constexpr int kDefaultMaxTokens = 16;

class CompletionWriter : public ChoicesWriter {
 public:
  CompletionWriter(const ServedModel& model, const Setting& body)
      : ChoicesWriter(model, body, {"cmpl-", "text_completion", "text_completion"}),
        echoes_(body["echo"].value_or(false)),
        has_logprobs_(body["logprobs"]),
        has_prompt_logprobs_(body["prompt_logprobs"]) {}

 private:
  std::vector<Json> fields_of(const Stretch& stretch) override {
    std::vector<Json> chunks(1);
    const bool echoes = echoes_ && stretch.is_first;
    chunks[0]["text"] = echoes ? stretch.choice.prompt->text + stretch.text.answer : stretch.text.answer;
    if (has_logprobs_) chunks[0]["logprobs"] = logprobs_of(stretch, echoes);
    if (has_prompt_logprobs_ && stretch.is_first)
      chunks[0]["prompt_logprobs"] = texts().prompt_logprobs(stretch.choice);
    return chunks;
  }

  Json logprobs_of(const Stretch& stretch, bool echoes) {
    Json lists = {{"tokens", Json::array()},
                  {"text_offset", Json::array()},
                  {"token_logprobs", Json::array()},
                  {"top_logprobs", Json::array()}};
    const auto add = [&, &offset = offsets_[stretch.index]](int32_t token, const TokenScores* scores) {
      const std::string text = texts().text(token);
      lists["tokens"].push_back(text);
      lists["text_offset"].push_back(offset);
      offset += std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
      lists["token_logprobs"].push_back(scores != nullptr ? Json(scores->chosen.logprob) : Json());
      Json& top = lists["top_logprobs"].emplace_back();
      if (scores == nullptr) return;
      // Of tokens with one text, the likeliest comes first and stays.
      for (const ScoredToken& scored : likeliest_of(*scores)) top.emplace(texts().text(scored.token), scored.logprob);
      top.emplace(text, scores->chosen.logprob);
    };
    if (echoes) {
      add(stretch.choice.prompt->tokens.front(), nullptr);
      for (const TokenScores& scores : stretch.choice.prompt_scores) add(scores.chosen.token, &scores);
    }
    for (const TokenScores& scores : stretch.scores) add(scores.chosen.token, &scores);
    return lists;
  }

  bool echoes_;
  bool has_logprobs_;
  bool has_prompt_logprobs_;
  std::map<int, int64_t> offsets_;  // in characters, by choice
};

}  // namespace

Job read_completion(const ServedModel& model, const Setting& body) {
  JobSpec spec{.prompts = read_prompts(model, body["prompt"], body["add_special_tokens"].value_or(true)),
               .max_tokens = body["max_tokens"].optional<int>(),
               .default_max_tokens = kDefaultMaxTokens,
               .logprobs = read_logprobs(model, body["logprobs"]),
               .prompt_logprobs = read_logprobs(model, body["prompt_logprobs"])};
  if (!spec.prompt_logprobs && body["echo"].value_or(false)) spec.prompt_logprobs = spec.logprobs;
  Job job = make_job(model, body, std::move(spec));
  job.writer = std::make_unique<CompletionWriter>(model, body);
  return job;
}

}  // namespace nybble::server
