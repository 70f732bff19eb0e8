#include "text/grammar/constraints.h"

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "text/grammar/bound_answer.h"
#include "text/grammar/calls_or_answer.h"
#include "text/grammar/strict_calls.h"
#include "text/grammar/thinking_budget.h"

namespace nybble {
namespace {

class LiftedAtEnd final : public TokenConstraint {
 public:
  LiftedAtEnd(std::unique_ptr<TokenConstraint> inner, std::vector<int32_t> end_tokens)
      : inner_(std::move(inner)), end_tokens_(std::move(end_tokens)) {}

  bool fill_mask(std::span<uint32_t> mask) override { return !has_ended_ && inner_->fill_mask(mask); }
  void accept(int32_t token) override {
    has_ended_ = has_ended_ || std::ranges::count(end_tokens_, token) > 0;
    if (!has_ended_) inner_->accept(token);
  }
  void mark() override {
    had_ended_ = has_ended_;
    inner_->mark();
  }
  void rewind() override {
    has_ended_ = had_ended_;
    inner_->rewind();
  }

 private:
  std::unique_ptr<TokenConstraint> inner_;
  std::vector<int32_t> end_tokens_;
  bool has_ended_ = false;
  bool had_ended_ = false;  // at the mark
};

}  // namespace

class ConstraintCompiler::LazyIndex {
 public:
  explicit LazyIndex(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  std::shared_ptr<const TokenIndex> get(int vocabulary) {
    const std::lock_guard lock(mutex_);
    if (!index_) index_ = std::make_shared<TokenIndex>(tokenizer_, vocabulary);
    return index_;
  }

 private:
  Tokenizer tokenizer_;
  std::mutex mutex_;
  std::shared_ptr<const TokenIndex> index_;
};

ConstraintCompiler::ConstraintCompiler(Tokenizer tokenizer, int vocabulary)
    : vocabulary_(vocabulary), index_(std::make_shared<LazyIndex>(std::move(tokenizer))) {}

std::shared_ptr<const ReplyGrammar> ConstraintCompiler::compile(const ConstraintSpec& spec) const {
  const bool is_free = spec.kind == ConstraintSpec::Kind::kFree;
  if (is_free && !wants_strict_calls(spec)) return nullptr;
  std::vector<int32_t> end_tokens = spec.end_tokens;
  std::erase_if(end_tokens, [&](int32_t token) { return token < 0 || token >= vocabulary_; });
  if (end_tokens.empty()) fail("structured output needs a token that ends the reply, and the model has none");
  const std::shared_ptr<const TokenIndex> index = index_->get(vocabulary_);
  if (is_free) return compile_strict_calls(spec, index, std::move(end_tokens));
  if (spec.kind == ConstraintSpec::Kind::kStructuralTag && wants_strict_calls(spec))
    fail("structural_tag excludes strict tools and allowed_tools, since it describes the calls itself");
  const bool may_call = spec.tools && spec.syntax.tools != ToolSyntax::kNone &&
                        spec.kind != ConstraintSpec::Kind::kCalls && spec.kind != ConstraintSpec::Kind::kStructuralTag;
  return (may_call ? compile_calls_or_answer : compile_bound_answer)(spec, index, end_tokens);
}

std::unique_ptr<TokenConstraint> ConstraintCompiler::limit_thinking(ReplySyntax syntax, std::span<const int32_t> prompt,
                                                                    int budget,
                                                                    std::unique_ptr<TokenConstraint> answer) const {
  return nybble::limit_thinking(index_->get(vocabulary_), syntax, prompt, budget, std::move(answer));
}

std::unique_ptr<TokenConstraint> lift_at_end(std::unique_ptr<TokenConstraint> constraint,
                                             std::vector<int32_t> end_tokens) {
  return std::make_unique<LiftedAtEnd>(std::move(constraint), std::move(end_tokens));
}

}  // namespace nybble
