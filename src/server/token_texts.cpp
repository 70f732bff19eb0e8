#include "server/token_texts.h"

#include "base/json_value.h"

namespace nybble::server {

std::string TokenTexts::text(int32_t token) const {
  if (as_ids_) return fmt::format("token_id:{}", token);
  TextStream stream(tokenizer_.value(), {}, false);
  const std::string whole = stream.push(token);
  return whole + stream.finish();
}

Json TokenTexts::chat_logprobs(std::span<const TokenScores> scores) const {
  const auto entry = [&](const ScoredToken& scored) {
    const std::string_view bytes = tokenizer_ ? tokenizer_->token_bytes(scored.token) : "";
    return Json{{"token", text(scored.token)},
                {"logprob", scored.logprob},
                {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  Json entries = Json::array();
  for (const TokenScores& own : scores) {
    Json& top = entries.emplace_back(entry(own.chosen))["top_logprobs"] = Json::array();
    for (const ScoredToken& scored : likeliest_of(own)) top.push_back(entry(scored));
  }
  return entries;
}

Json TokenTexts::ranked_logprobs(const TokenScores& scores) const {
  Json by_id;
  const auto add = [&](const ScoredToken& scored, int rank) {
    by_id[std::to_string(scored.token)] = {
        {"logprob", scored.logprob}, {"rank", rank}, {"decoded_token", text(scored.token)}};
  };
  add(scores.chosen, scores.rank);
  for (int place = 0; place < scores.count; ++place) add(scores.likeliest[place], place + 1);
  return by_id;
}

Json TokenTexts::prompt_logprobs(const Choice& choice) const {
  Json positions = Json::array({nullptr});
  for (const TokenScores& scores : choice.prompt_scores) positions.push_back(ranked_logprobs(scores));
  return positions;
}

}  // namespace nybble::server
