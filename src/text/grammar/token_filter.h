#pragma once

// vLLM's allowed_token_ids and bad_words, as a mask over that of any other constraint. make_job() makes one filter for
// a request, and its replies share it.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "text/token_constraint.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

struct TokenFilter {
  // With no `allowed` ids, all are. `tokenizer` may be null if there are no bad words. Fails if no token is left.
  TokenFilter(int vocabulary, std::span<const int32_t> allowed, std::span<const std::string> bad_words,
              const Tokenizer* tokenizer);

  std::vector<uint32_t> mask;
  std::vector<std::vector<int32_t>> bad_sequences;  // of two or more tokens, whose last may not follow the others
};

// `inner` may be null. A mask that comes out empty is an Error, which ends the request.
std::unique_ptr<TokenConstraint> filter_tokens(std::shared_ptr<const TokenFilter> filter,
                                               std::unique_ptr<TokenConstraint> inner);

}  // namespace nybble
