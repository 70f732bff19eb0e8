#include "text/grammar/token_filter.h"

#include <algorithm>

#include "base/error.h"
#include "text/grammar/token_index.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

bool is_empty_mask(std::span<const uint32_t> mask) {
  return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

class FilteredTokens final : public TokenConstraint {
 public:
  FilteredTokens(std::shared_ptr<const TokenFilter> filter, std::unique_ptr<TokenConstraint> inner)
      : filter_(std::move(filter)), inner_(std::move(inner)) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    if (!inner_ || !inner_->fill_mask(mask)) std::ranges::fill(mask, ~0U);
    for (size_t word = 0; word < mask.size(); ++word)
      mask[word] &= word < filter_->mask.size() ? filter_->mask[word] : 0;
    for (const std::vector<int32_t>& sequence : filter_->bad_sequences) {
      if (sequence.size() <= tokens_.size() + 1 && std::equal(sequence.rbegin() + 1, sequence.rend(), tokens_.rbegin()))
        forbid_token(mask, sequence.back());
    }
    if (is_empty_mask(mask))
      fail("allowed_token_ids, bad_words and the form of the answer leave no token after {} of the reply",
           tokens_.size());
    return true;
  }

  void accept(int32_t token) override {
    tokens_.push_back(token);
    if (inner_) inner_->accept(token);
  }

  void mark() override {
    marked_ = tokens_.size();
    if (inner_) inner_->mark();
  }

  void rewind() override {
    tokens_.resize(marked_);
    if (inner_) inner_->rewind();
  }

 private:
  std::shared_ptr<const TokenFilter> filter_;
  std::unique_ptr<TokenConstraint> inner_;
  std::vector<int32_t> tokens_;
  size_t marked_ = 0;
};

}  // namespace

TokenFilter::TokenFilter(int vocabulary, std::span<const int32_t> allowed, std::span<const std::string> bad_words,
                         const Tokenizer* tokenizer)
    : mask((vocabulary + 31) / 32) {
  for (int32_t token = 0; allowed.empty() && token < vocabulary; ++token) allow_token(mask, token);
  for (const int32_t token : allowed) {
    if (token < 0 || token >= vocabulary)
      fail("allowed_token_ids holds {}, which is outside the model's vocabulary of {}", token, vocabulary);
    allow_token(mask, token);
  }
  for (const std::string& word : bad_words) {
    if (is_blank(word)) fail("bad_words holds a word that is blank");
    const std::string bare = word.substr(word.find_first_not_of(kSpaces));
    for (const std::string& spelling : {bare, " " + bare}) {
      std::vector<int32_t> tokens = tokenizer->encode(spelling, false);
      if (tokens.empty() || tokens.back() >= vocabulary) continue;
      if (tokens.size() == 1) {
        forbid_token(mask, tokens.front());
      } else {
        bad_sequences.push_back(std::move(tokens));
      }
    }
  }
  if (is_empty_mask(mask)) fail("bad_words leaves none of allowed_token_ids");
}

std::unique_ptr<TokenConstraint> filter_tokens(std::shared_ptr<const TokenFilter> filter,
                                               std::unique_ptr<TokenConstraint> inner) {
  return std::make_unique<FilteredTokens>(std::move(filter), std::move(inner));
}

}  // namespace nybble
