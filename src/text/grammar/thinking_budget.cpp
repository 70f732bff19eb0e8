#include "text/grammar/thinking_budget.h"

#include <algorithm>

#include "base/error.h"
#include "text/reply/muse_messages.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

class ThinkingBudget final : public TokenConstraint {
 public:
  ThinkingBudget(std::shared_ptr<const TokenIndex> index, ReplySyntax syntax, std::span<const int32_t> prompt,
                 int budget, std::unique_ptr<TokenConstraint> answer)
      : index_(std::move(index)),
        answer_(std::move(answer)),
        message_end_(syntax.reasoning == ReasoningSyntax::kHarmony ? index_->find("<|end|>")
                     : syntax.reasoning == ReasoningSyntax::kMuse  ? index_->find(kMuseMessageEnd)
                                                                   : std::nullopt),
        is_gemma_(syntax.reasoning == ReasoningSyntax::kGemma),
        between_parts_(
            first_stage(syntax.reasoning, *index_, message_end_ ? std::vector{*message_end_} : std::vector<int32_t>{})),
        state_{first_stage(syntax.reasoning, *index_, prompt), CallOpener(syntax.tools, *index_), budget} {
    if (between_parts_.routes.empty())
      fail("thinking_token_budget needs a model whose reasoning has tokens of its own");
    if (state_.stage.after_tag) state_.stage = between_parts_;
  }

  bool fill_mask(std::span<uint32_t> mask) override {
    if (!must_close()) return answer_ && answer_->fill_mask(mask);
    std::ranges::fill(mask, 0);
    allow_token(mask, state_.stage.routes.front().tokens.front());
    return true;
  }

  void accept(int32_t token) override {
    if (answer_) answer_->accept(token);
    ReplyStage& stage = state_.stage;
    if (must_close()) {
      state_.is_closing = stage.follow(token) && stage.kind == Kind::kMarkup;
    } else if (token == message_end_) {
      stage = between_parts_;
    } else if (!stage.follow(token)) {
      take_text(token);
    }
    // Until the answer has begun, a model may start to reason again.
    if (stage.after_tag) stage = between_parts_;
  }

  void mark() override {
    marked_ = state_;
    if (answer_) answer_->mark();
  }

  void rewind() override {
    state_ = std::move(marked_);
    if (answer_) answer_->rewind();
  }

 private:
  using Kind = ReplyStage::Kind;

  struct State {
    ReplyStage stage;
    CallOpener opener;  // which ends the reasoning too
    int tokens_left = 0;
    bool is_closing = false;  // by markup of several tokens, some of which have been forced
  };

  // Gemma's channel has one name, so its opening is forced to its end too.
  bool must_close() const {
    return state_.is_closing || (is_gemma_ && state_.stage.kind == Kind::kMarkup) ||
           (state_.stage.kind == Kind::kReasoning && state_.tokens_left == 0);
  }

  void take_text(int32_t token) {
    if (state_.stage.kind == Kind::kReasoning && !state_.opener.read(token)) {
      --state_.tokens_left;
    } else if (is_gemma_) {
      state_.stage = between_parts_;
    } else if (state_.stage.kind != Kind::kUndecided || !is_blank(index_->tokenizer().token_bytes(token))) {
      state_.stage = {Kind::kAnswer};
    }
  }

  std::shared_ptr<const TokenIndex> index_;
  std::unique_ptr<TokenConstraint> answer_;
  std::optional<int32_t> message_end_;  // harmony's or Muse's, after which any kind of message may come
  bool is_gemma_;                       // which may reason again after its answer has begun
  ReplyStage between_parts_;
  State state_;
  State marked_;
};

}  // namespace

std::unique_ptr<TokenConstraint> limit_thinking(std::shared_ptr<const TokenIndex> index, ReplySyntax syntax,
                                                std::span<const int32_t> prompt, int budget,
                                                std::unique_ptr<TokenConstraint> answer) {
  return std::make_unique<ThinkingBudget>(std::move(index), syntax, prompt, budget, std::move(answer));
}

}  // namespace nybble
