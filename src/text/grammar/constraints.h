#pragma once

// The entry to structured output. make_job() compiles what a request asks of its answer, and gets a TokenConstraint for
// each reply, which gives the engine a mask at each step.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/reply/syntax.h"
#include "text/token_constraint.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

// What a request asks of the answer. The reasoning is always free. Given tools and `syntax.tools`, the model may call
// those in the place of an answer; a structural tag must describe its calls itself.
struct ConstraintSpec {
  enum class Kind {
    kFree,  // but for the arguments of calls to tools with "strict": true
    kJsonObject,
    kJsonSchema,
    kChoice,
    kRegex,
    kGrammar,
    kStructuralTag,
    kAnyText,  // which a free reply need not be, where a call is a message of its own
    kCalls,    // in `syntax.forced`
  };
  Kind kind = Kind::kFree;
  std::shared_ptr<const Json> schema;  // kJsonSchema and kStructuralTag
  std::string text;                    // kRegex and kGrammar
  std::vector<std::string> choices;    // kChoice: exactly one of these texts
  std::shared_ptr<const Json> tools;   // OpenAI's chat `tools` array, or null
  bool several_calls = false;          // where a grammar writes the calls: one or more
  bool only_these_tools = false;       // kFree: the prompt shows others, which may not be called
  ReplySyntax syntax;
  std::vector<int32_t> end_tokens;  // not empty
};

// Compiled once for a request, and shared by its replies.
class ReplyGrammar {
 public:
  virtual ~ReplyGrammar() = default;

  // The constraint keeps alive all that it needs.
  virtual std::unique_ptr<TokenConstraint> start(std::span<const int32_t> prompt) const = 0;

  size_t bytes = 0;  // that it takes, roughly
};

// One for each server. Any number of threads may share it.
class ConstraintCompiler {
 public:
  // `vocabulary` is the model's count of logits. The tokens are indexed when a request first needs them.
  ConstraintCompiler(Tokenizer tokenizer, int vocabulary);

  // Null if nothing is constrained. A schema that is malformed, unsatisfiable or not enforceable is an error.
  std::shared_ptr<const ReplyGrammar> compile(const ConstraintSpec& spec) const;
  // Adds a limit on the tokens of reasoning to the constraint of one reply, which may be null.
  std::unique_ptr<TokenConstraint> limit_thinking(ReplySyntax syntax, std::span<const int32_t> prompt, int budget,
                                                  std::unique_ptr<TokenConstraint> answer) const;

 private:
  class LazyIndex;

  int vocabulary_;
  std::shared_ptr<LazyIndex> index_;
};

// For ignore_eos: once one of the end tokens has come, anything may follow.
std::unique_ptr<TokenConstraint> lift_at_end(std::unique_ptr<TokenConstraint> constraint,
                                             std::vector<int32_t> end_tokens);

}  // namespace nybble
