#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "text/grammar/constraints.h"
#include "tokenizer/small_tokenizer.h"

namespace nybble::test {

inline constexpr int kLogits = 320;

// The small tokenizer, with the marks of all reply syntaxes.
inline const Tokenizer& marked_tokenizer() {
  static const Tokenizer kTokenizer = [] {
    nlohmann::json document = small_document();
    auto& added = document["added_tokens"];
    for (const char* token :
         {"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>", "<|tool_call_begin|>",
          "<|tool_call_argument_begin|>", "<|tool_call_end|>", "<|channel>", "<channel|>"}) {
      added.push_back({{"content", token}, {"special", true}});
    }
    for (const char* token : {"</think>", "<mm:think>", "</mm:think>", "<tool_call>", "</tool_call>"}) {
      added.push_back({{"content", token}, {"special", false}});
    }
    return load_text(document.dump());
  }();
  return kTokenizer;
}

inline std::shared_ptr<const Json> json_of(std::string_view text) {
  return std::make_shared<Json>(parse_json(text, "the test"));
}

inline ConstraintSpec schema_spec(std::string_view schema) {
  return {.kind = ConstraintSpec::Kind::kJsonSchema, .schema = json_of(schema), .end_tokens = {kEnd}};
}

inline std::shared_ptr<const ReplyGrammar> compile(const ConstraintSpec& spec) {
  return ConstraintCompiler(marked_tokenizer(), kLogits).compile(spec);
}

// Plays a reply in which ^ stands before the first token that must be refused. Without one, it must be able to end.
inline testing::AssertionResult plays(const ConstraintSpec& spec, std::string_view reply,
                                      std::string_view prompt = "") {
  const auto encode = [](std::string_view text) {
    if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; }))
      return marked_tokenizer().encode(text, false);
    const std::vector<uint8_t> bytes(text.begin(), text.end());  // which need not be UTF-8
    return std::vector<int32_t>(bytes.begin(), bytes.end());
  };
  const size_t caret = reply.find('^');
  std::vector<int32_t> ids = encode(reply.substr(0, caret));
  ids.push_back(caret == reply.npos ? kEnd : encode(reply.substr(caret + 1)).at(0));

  const auto constraint = compile(spec)->start(encode(prompt));
  for (size_t i = 0; i < ids.size(); ++i) {
    std::vector<uint32_t> mask(kLogits / 32, ~0U);
    // As if the next tokens had been drafted and taken back.
    constraint->mark();
    for (size_t draft = i; draft < i + 3 && draft + 1 < ids.size(); ++draft) constraint->accept(ids[draft]);
    constraint->rewind();
    const bool masked = constraint->fill_mask(mask);
    if (masked && mask.back() != 0) return testing::AssertionFailure() << "an id past the tokenizer is allowed";
    const bool allowed = !masked || ((mask[ids[i] / 32] >> (ids[i] % 32)) & 1);
    const bool is_last = i + 1 == ids.size();
    if (allowed == (is_last && caret != reply.npos)) {
      return testing::AssertionFailure() << "token " << i << (allowed ? " is allowed: " : " is refused: ") << reply;
    }
    if (!is_last) constraint->accept(ids[i]);
  }
  return testing::AssertionSuccess();
}

inline void check(const ConstraintSpec& spec, const std::vector<std::string>& replies, std::string_view prompt = "") {
  for (const std::string& reply : replies) EXPECT_TRUE(plays(spec, reply, prompt));
}

}  // namespace nybble::test
