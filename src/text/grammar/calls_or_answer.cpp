#include "text/grammar/calls_or_answer.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "text/grammar/bound_answer.h"
#include "text/grammar/message_calls.h"
#include "text/reply/calls/syntaxes.h"

namespace nybble {
namespace {

// Follows both constraints until a token suits only one of them.
class EitherConstraint final : public TokenConstraint {
 public:
  EitherConstraint(std::unique_ptr<TokenConstraint> answer, std::unique_ptr<TokenConstraint> calls, size_t mask_words,
                   std::optional<int32_t> call_opener)
      : branches_{std::move(answer), std::move(calls)}, mask_words_(mask_words), call_opener_(call_opener) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    if (chosen_ != nullptr) return chosen_->fill_mask(mask);
    update_masks();
    std::ranges::fill(mask, 0);
    std::ranges::transform(masks_[0], masks_[1], mask.begin(), std::bit_or());
    return true;
  }

  void accept(int32_t token) override {
    if (chosen_ == nullptr) {
      update_masks();
      const bool is_answer = allows_token(masks_[0], token);
      if (is_answer != allows_token(masks_[1], token)) chosen_ = branches_[is_answer ? 0 : 1].get();
      has_masks_ = false;
    }
    if (chosen_ != nullptr) return chosen_->accept(token);
    for (const auto& branch : branches_) branch->accept(token);
  }

  void mark() override {
    marked_ = chosen_;
    for (const auto& branch : branches_) branch->mark();
  }

  void rewind() override {
    chosen_ = marked_;
    has_masks_ = false;
    for (const auto& branch : branches_) branch->rewind();
  }

 private:
  void update_masks() {
    if (std::exchange(has_masks_, true)) return;
    for (size_t branch = 0; branch < branches_.size(); ++branch) {
      masks_[branch].resize(mask_words_);
      branches_[branch]->fill_mask(masks_[branch]);
    }
    // The parser would take it for a call even where the answer's form allows it.
    if (call_opener_) forbid_token(masks_[0], *call_opener_);
  }

  std::array<std::unique_ptr<TokenConstraint>, 2> branches_;  // which both always give a mask
  size_t mask_words_;
  std::optional<int32_t> call_opener_;
  std::array<std::vector<uint32_t>, 2> masks_;
  bool has_masks_ = false;
  TokenConstraint* chosen_ = nullptr;
  TokenConstraint* marked_ = nullptr;
};

struct EitherGrammar final : ReplyGrammar {
  std::unique_ptr<TokenConstraint> start(std::span<const int32_t> prompt) const override {
    std::unique_ptr<TokenConstraint> of_calls = calls->start(prompt);
    if (!of_calls) return answer->start(prompt);
    return std::make_unique<EitherConstraint>(answer->start(prompt), std::move(of_calls), mask_words, call_opener);
  }

  std::shared_ptr<const ReplyGrammar> answer;
  std::shared_ptr<const ReplyGrammar> calls;
  size_t mask_words = 0;
  std::optional<int32_t> call_opener;
};

}  // namespace

std::shared_ptr<const ReplyGrammar> compile_calls_or_answer(const ConstraintSpec& spec,
                                                            const std::shared_ptr<const TokenIndex>& index,
                                                            const std::vector<int32_t>& end_tokens) {
  auto either = std::make_shared<EitherGrammar>();
  either->answer = compile_bound_answer(spec, index, end_tokens);
  either->calls = compile_message_calls(spec, index, end_tokens);
  if (!either->calls) either->calls = compile_chosen_calls(spec, index, end_tokens);
  either->mask_words = index->mask_words();
  either->call_opener = index->find(tag_that_ends_reasoning(spec.syntax.tools));
  either->bytes = either->answer->bytes + either->calls->bytes;
  return either;
}

}  // namespace nybble
