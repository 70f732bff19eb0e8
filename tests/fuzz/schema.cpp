// A JSON schema. What its masks let through must be JSON.

#include "base/json_value.h"
#include "fuzz/target.h"
#include "text/grammar/constraints.h"
#include "tokenizer/small_tokenizer.h"

void nybble::fuzz::run(std::string_view input) {
  constexpr int kVocabulary = 288;
  static const Tokenizer kTokenizer = test::small_tokenizer();
  static const ConstraintCompiler kCompiler(kTokenizer, kVocabulary);
  const auto grammar = kCompiler.compile({.kind = ConstraintSpec::Kind::kJsonSchema,
                                          .schema = std::make_shared<Json>(parse_json(input, "the schema")),
                                          .end_tokens = {test::kEnd}});
  const auto constraint = grammar->start({});
  std::minstd_rand random(input.size());
  for (std::string text; text.size() < 100;) {
    const int32_t token = draw(constraint.get(), kVocabulary, test::kEnd, random);
    if (token == test::kEnd) return require(Json::accept(text), "a finished answer is JSON");
    require(!kTokenizer.token_bytes(token).empty(), "an answer is text");
    text += kTokenizer.token_bytes(token);
  }
}
