#include "text/grammar/constraints.h"

#include <mutex>

#include "base/error.h"
#include "text/grammar/bound_answer.h"
#include "text/grammar/strict_calls.h"

namespace nybble {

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
  return (is_free ? compile_strict_calls : compile_bound_answer)(spec, index_->get(vocabulary_), std::move(end_tokens));
}

}  // namespace nybble
