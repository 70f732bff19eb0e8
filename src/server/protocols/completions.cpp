// POST /v1/completions

#include <algorithm>

#include "base/json_value.h"
#include "server/protocols/choices_writer.h"
#include "server/protocols/protocols.h"
#include "server/protocols/request_fields.h"

namespace nybble::server {
namespace {

constexpr int kDefaultMaxTokens = 16;

class CompletionWriter : public ChoicesWriter {
 public:
  CompletionWriter(const ServedModel& model, const Setting& body)
      : ChoicesWriter(model, body, {"cmpl-", "text_completion", "text_completion"}),
        echoes_(body["echo"].value_or(false)),
        has_logprobs_(body["logprobs"]) {}

  void score_prompt(const Choice& choice, const TokenScores& scores) override {
    ChoicesWriter::score_prompt(choice, scores);
    if (echoes_ && has_logprobs_) add(echo_of(choice).logprobs, scores.chosen.token, &scores);
  }

 private:
  // OpenAI's four lists, with an item for each token.
  struct Logprobs {
    JsonList tokens;
    JsonList offsets;
    JsonList chosen;
    JsonList likeliest;
    int64_t characters = 0;
  };
  // What the choices of one prompt all start with.
  struct Echo {
    SharedText text;  // a JSON string without its closing quote
    Logprobs logprobs;
  };

  void add(Logprobs& lists, int32_t token, const TokenScores* scores) const {
    lists.tokens.add(texts().quoted(token));
    lists.offsets.add(std::to_string(lists.characters));
    lists.characters += std::ranges::count_if(texts().text(token), [](char byte) { return (byte & 0xC0) != 0x80; });
    lists.chosen.add(scores != nullptr ? logprob_text(scores->chosen.logprob) : "null");
    lists.likeliest.add(scores != nullptr ? by_text(*scores) : "null");
  }

  // Of tokens with one text, the likeliest comes first and stays.
  std::string by_text(const TokenScores& scores) const {
    std::string json;
    std::vector<std::string> keys;
    const auto add_once = [&](const ScoredToken& scored) {
      std::string key = texts().quoted(scored.token);
      if (std::ranges::count(keys, key) > 0) return;
      json.append(keys.empty() ? "{" : ",").append(key).append(":").append(logprob_text(scored.logprob));
      keys.push_back(std::move(key));
    };
    std::ranges::for_each(likeliest_of(scores), add_once);
    add_once(scores.chosen);
    return json + '}';
  }

  Echo& echo_of(const Choice& choice) {
    Echo& echo = echoes_by_prompt_[choice.prompt_number];
    if (!echo.text.empty()) return echo;
    std::string text = to_text(choice.prompt->text);
    text.pop_back();
    echo.text = std::move(text);
    if (has_logprobs_) add(echo.logprobs, choice.prompt->tokens.front(), nullptr);
    return echo;
  }

  void keep_scores(const Progress& progress) override {
    if (!has_logprobs_) return;
    Logprobs& lists = logprobs_[progress.index];
    if (echoes_ && progress.is_first) lists = echo_of(progress.choice).logprobs;
    for (const TokenScores& scores : progress.scores) add(lists, scores.chosen.token, &scores);
  }

  SharedText take_logprobs(int index) {
    Logprobs& lists = logprobs_[index];
    const auto take = [](JsonList& list) { return std::exchange(list, {}).text(); };
    return object_text({}, {{"tokens", take(lists.tokens)},
                            {"text_offset", take(lists.offsets)},
                            {"token_logprobs", take(lists.chosen)},
                            {"top_logprobs", take(lists.likeliest)}});
  }

  std::vector<Chunk> chunks_of(const Progress& progress) override {
    std::vector<Chunk> chunks(1);
    JsonMembers& members = chunks[0].spelled;
    SharedText text = echoes_ && progress.is_first ? echo_of(progress.choice).text : SharedText("\"");
    text.add(std::string_view(to_text(progress.text.answer)).substr(1));
    members.emplace_back("text", std::move(text));
    members.emplace_back("logprobs", has_logprobs_ ? take_logprobs(progress.index) : SharedText("null"));
    if (has_prompt_logprobs() && progress.is_first)
      members.emplace_back("prompt_logprobs", prompt_logprobs(progress.choice));
    return chunks;
  }

  bool echoes_;
  bool has_logprobs_;
  std::map<int, Echo> echoes_by_prompt_;
  std::map<int, Logprobs> logprobs_;  // by choice, since its last chunk
};

}  // namespace

Job read_completion(const ServedModel& model, const Setting& body) {
  GenerationRequest request = read_completion_fields(model, body);
  request.stopping.max_tokens = body["max_tokens"].optional<int>();
  request.stopping.default_max_tokens = kDefaultMaxTokens;
  Reporting& reporting = request.reporting;
  reporting.logprobs = read_logprobs(model, body["logprobs"]);
  reporting.prompt_logprobs = read_logprobs(model, body["prompt_logprobs"]);
  if (!reporting.prompt_logprobs && reporting.echoes_prompt) reporting.prompt_logprobs = reporting.logprobs;
  if (request.stopping.max_tokens == 0 && !reporting.scored_tokens.empty())
    body["logprob_token_ids"].reject("applies to the reply, so max_tokens cannot be 0");
  require_logprobs_for_listed_tokens(body, reporting);
  request.input = read_prompts(model, body["prompt"], body["add_special_tokens"].value_or(true));
  return make_job(model, std::move(request), std::make_unique<CompletionWriter>(model, body));
}

}  // namespace nybble::server
