#pragma once

// The shapes of log-probabilities that the completions and chat routes share.

#include "server/reply.h"
#include "server/served_model.h"

namespace nybble::server {

class TokenTexts {
 public:
  TokenTexts(const ServedModel& model, const Setting& body)
      : tokenizer_(model.tokenizer), as_ids_(!model.tokenizer || body["return_tokens_as_token_ids"].value_or(false)) {}

  // Valid UTF-8, so parts of a character all read alike.
  std::string text(int32_t token) const;
  // {"token", "logprob", "bytes", "top_logprobs"} for each.
  Json chat_logprobs(std::span<const TokenScores> scores) const;
  // vLLM's map from ids to {"logprob", "rank", "decoded_token"}.
  Json ranked_logprobs(const TokenScores& scores) const;
  // Null, and then such a map for each later token.
  Json prompt_logprobs(const Choice& choice) const;

 private:
  const std::optional<Tokenizer>& tokenizer_;
  bool as_ids_;
};

inline std::span<const ScoredToken> likeliest_of(const TokenScores& scores) {
  return {scores.likeliest, static_cast<size_t>(scores.count)};
}

}  // namespace nybble::server
