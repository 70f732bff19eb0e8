#include "text/reply/choose_syntax.h"

#include "support/expect_error.h"
#include "text/template/chat_template.h"
#include "tokenizer/small_tokenizer.h"

namespace nybble {
namespace {

using test::with_tokens;

TEST(ChooseSyntax, FromTheVocabulary) {
  const auto choose = [](const std::vector<std::string>& tokens) {
    const ReplySyntax syntax = choose_syntax(with_tokens(tokens), "", "", "");
    return std::pair(syntax.reasoning, syntax.tools);
  };
  EXPECT_EQ(choose({}), std::pair(ReasoningSyntax::kNone, ToolSyntax::kNone));
  EXPECT_EQ(choose({"<|start|>", "<|channel|>", "<|message|>", "<|end|>"}),
            std::pair(ReasoningSyntax::kHarmony, ToolSyntax::kHarmony));
  EXPECT_EQ(choose({"<think>", "</think>", "<tool_call>"}),
            std::pair(ReasoningSyntax::kThinkTags, ToolSyntax::kHermes));
  EXPECT_EQ(choose({"<mm:think>", "</mm:think>", "<tool_call>", "]<]minimax[>["}),
            std::pair(ReasoningSyntax::kThinkTags, ToolSyntax::kMiniMax));
  EXPECT_EQ(choose({"<|tool_calls_section_begin|>"}).second, ToolSyntax::kKimi);
  EXPECT_EQ(choose({"<|python_tag|>"}).second, ToolSyntax::kLlamaJson);
}

TEST(ChooseSyntax, TheTemplateOutweighsTheVocabulary) {
  const test::ScratchFolder folder;
  folder.write("tokenizer_config.json", R"({"chat_template": [{"name": "default", "template": "</think>"},
                                           {"name": "tool_use", "template": "<tool_call><function=f><parameter=a>"}]})");
  const ReplySyntax syntax =
      choose_syntax(with_tokens({"<tool_call>"}), ChatTemplate::load(folder.path()).value().source(), "", "");
  EXPECT_EQ(syntax.reasoning, ReasoningSyntax::kThinkTags);
  EXPECT_EQ(syntax.tools, ToolSyntax::kQwen3Coder);
}

TEST(ChooseSyntax, ByName) {
  const Tokenizer tokenizer = with_tokens({"<tool_call>"});
  const ReplySyntax syntax = choose_syntax(tokenizer, "", "Openai_GptOss", "KIMI_K2");
  EXPECT_EQ(syntax.reasoning, ReasoningSyntax::kHarmony);
  EXPECT_EQ(syntax.tools, ToolSyntax::kKimi);
  EXPECT_EQ(choose_syntax(tokenizer, "", "qwen3", "").tools, ToolSyntax::kHermes);
  EXPECT_ERROR(choose_syntax(tokenizer, "", "x", ""),
               "--reasoning-parser 'x' is unknown; the known ones are deepseek_r1");
  EXPECT_ERROR(choose_syntax(tokenizer, "", "", "x"),
               "--tool-call-parser 'x' is unknown; the known ones are deepseek_v3");
}

}  // namespace
}  // namespace nybble
