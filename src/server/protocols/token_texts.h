#pragma once

// Spells log-probabilities in the shapes that several routes share. A prompt has millions of them, so these write JSON
// text directly.

#include <map>

#include "server/protocols/json_text.h"
#include "serving/reply.h"

namespace nybble::server {

class TokenTexts {
 public:
  TokenTexts(const ServedModel& model, const Setting& body)
      : tokenizer_(model.tokenizer), as_ids_(!model.tokenizer || body["return_tokens_as_token_ids"].value_or(false)) {}

  // Valid UTF-8, so parts of a character all read alike.
  std::string text(int32_t token) const;
  // The same as a JSON string.
  std::string quoted(int32_t token) const;
  // {"token", "logprob", "bytes", "top_logprobs"}
  std::string chat_logprobs(const TokenScores& scores) const;
  // vLLM's map from ids to {"logprob", "rank", "decoded_token"}. Tokens that the request listed have no known rank.
  std::string ranked_logprobs(const TokenScores& scores, bool are_listed = false) const;

 private:
  const std::optional<Tokenizer>& tokenizer_;
  bool as_ids_;
};

// vLLM's prompt_logprobs, for each prompt of a request: null, and then ranked log-probabilities for each later token.
class PromptLogprobs {
 public:
  void add(const TokenTexts& texts, const Choice& choice, const TokenScores& scores) {
    list_of(choice).add(texts.ranked_logprobs(scores));
  }
  SharedText text(const Choice& choice) { return list_of(choice).text(); }

 private:
  JsonList& list_of(const Choice& choice) {
    JsonList& list = lists_[choice.prompt_number];
    if (list.empty()) list.add("null");
    return list;
  }

  std::map<int, JsonList> lists_;
};

std::string logprob_text(float logprob);

inline std::span<const ScoredToken> likeliest_of(const TokenScores& scores) {
  return {scores.likeliest, static_cast<size_t>(scores.count)};
}

}  // namespace nybble::server
