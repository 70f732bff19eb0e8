#include "text/grammar/call_styles.h"

#include <algorithm>

namespace nybble {
namespace {

using enum CallStyle::Arguments;

constexpr CallStyle dsml(ToolSyntax syntax, Frame section) {
  return {.syntax = syntax,
          .arguments = kElements,
          .section = section,
          .between = "\n",
          .trigger = "<｜DSML｜invoke name=",
          .name = {"\"", "\">"},
          .end = "\n</｜DSML｜invoke>",
          .key = {"\n<｜DSML｜parameter name=\"", "\" string=\""},
          .text = {"true\">", {"</｜DSML｜parameter>"}},
          .json = {"false\">", "</｜DSML｜parameter>"}};
}

constexpr CallStyle kStyles[] = {
    {.syntax = ToolSyntax::kQwen3Coder,
     .arguments = kElements,
     .section = {"<tool_call>\n", "\n</tool_call>"},
     .between = "\n</tool_call>\n<tool_call>\n",
     .trigger = "<function=",
     .name = {"", ">"},
     .end = "\n</function>",
     .key = {"\n<parameter=", ">"},
     .text = {"\n", {"\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>"}},
     .json = {"\n", "\n</parameter>"}},
    {.syntax = ToolSyntax::kMiniMaxM2,
     .arguments = kElements,
     .section = {"<minimax:tool_call>\n", "\n</minimax:tool_call>"},
     .between = "\n",
     .trigger = "<invoke name=",
     .name = {"\"", "\">"},
     .end = "\n</invoke>",
     .key = {"\n<parameter name=\"", "\""},
     .text = {">", {"</parameter>"}},
     .json = {">", "</parameter>"}},
    {.syntax = ToolSyntax::kMiniMax,
     .arguments = kNestedElements,
     .section = {"]<]minimax[>[<tool_call>\n", "\n]<]minimax[>[</tool_call>"},
     .between = "\n",
     .trigger = "]<]minimax[>[<invoke name=",
     .name = {"\"", "\">"},
     .end = "]<]minimax[>[</invoke>",
     .key = {"]<]minimax[>[<", ""},
     .text = {"", {"]<]minimax[>["}},
     .json = {"", "]<]minimax[>["}},
    {.syntax = ToolSyntax::kMuse,
     .arguments = kElements,
     .section = {"<atem:function_calls>\n", "\n</atem:function_calls>"},
     .between = "\n",
     .trigger = "<atem:invoke name=",
     .name = {"\"", "\">"},
     .end = "\n</atem:invoke>",
     .key = {"\n<atem:parameter name=\"", "\""},
     .text = {">", {"</atem:parameter>"}},
     .json = {">", "</atem:parameter>"}},
    dsml(ToolSyntax::kDeepSeekV32, {"<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>"}),
    dsml(ToolSyntax::kDeepSeekV4, {"<｜DSML｜tool_calls>\n", "\n</｜DSML｜tool_calls>"}),
    {.syntax = ToolSyntax::kDeepSeekV41,
     .arguments = kElements,
     .section = {"<｜DSML｜ calls>\n", "\n</｜DSML｜ calls>"},
     .between = "\n",
     .trigger = "<｜DSML｜ invoke name=",
     .name = {"\"", "\">"},
     .end = "\n</｜DSML｜ invoke>",
     .key = {"\n<｜DSML｜ parameter name=\"", "\" string=\""},
     .text = {"true\">", {"</｜DSML｜ parameter>"}},
     .json = {"false\">", "</｜DSML｜ parameter>"}},
    {.syntax = ToolSyntax::kGlm45,
     .arguments = kElements,
     .between = "\n",
     .trigger = "<tool_call>",
     .end = "\n</tool_call>",
     .key = {"\n<arg_key>", "</arg_key>"},
     .text = {"\n<arg_value>", {"</arg_value>"}},
     .json = {"\n<arg_value>", "</arg_value>"}},
    {.syntax = ToolSyntax::kGlm47,
     .arguments = kElements,
     .trigger = "<tool_call>",
     .end = "</tool_call>",
     .key = {"<arg_key>", "</arg_key>"},
     .text = {"<arg_value>", {"</arg_value>"}},
     .json = {"<arg_value>", "</arg_value>"}},
    {.syntax = ToolSyntax::kGemma,
     .arguments = kGemma,
     .trigger = "<|tool_call>",
     .name = {"call:", "{"},
     .end = "}<tool_call|>",
     .key = {"", ":"},
     .text = {"<|\"|>", {"<|\"|>"}}},
    {.syntax = ToolSyntax::kPythonic,
     .arguments = kPython,
     .list = {"[", "]"},
     .name = {"", "("},
     .end = ")",
     .key = {"", "="}},
    {.syntax = ToolSyntax::kMistral, .arguments = kJson, .trigger = "[TOOL_CALLS]", .name = {"", "[ARGS]"}},
    {.syntax = ToolSyntax::kDeepSeekV3,
     .arguments = kJson,
     .section = {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"},
     .between = "\n",
     .trigger = "<｜tool▁call▁begin｜>",
     .name = {"function<｜tool▁sep｜>", "\n```json\n"},
     .end = "\n```<｜tool▁call▁end｜>"},
    {.syntax = ToolSyntax::kDeepSeekV31,
     .arguments = kJson,
     .section = {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"},
     .trigger = "<｜tool▁call▁begin｜>",
     .name = {"", "<｜tool▁sep｜>"},
     .end = "<｜tool▁call▁end｜>"},
    {.syntax = ToolSyntax::kKimi,
     .arguments = kNumberedJson,
     .section = {"<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"},
     .trigger = "<|tool_call_begin|>",
     .name = {"functions.", "<|tool_call_argument_begin|>"},
     .end = "<|tool_call_end|>"},
    {.syntax = ToolSyntax::kHermes,
     .arguments = kWholeJson,
     .trigger = "<tool_call>",
     .name = {"\n", ""},
     .end = "\n</tool_call>"},
    {.syntax = ToolSyntax::kLlamaJson, .arguments = kLlama},
    {.syntax = ToolSyntax::kMistralList, .arguments = kWholeJson, .trigger = "[TOOL_CALLS]", .list = {"[", "]"}},
    {.syntax = ToolSyntax::kGranite,
     .arguments = kWholeJson,
     .trigger = "<|tool_call|>",
     .other_trigger = "<tool_call>",
     .list = {"[", "]"}},
    {.syntax = ToolSyntax::kPhi,
     .arguments = kWholeJson,
     .trigger = "functools[",
     .other_trigger = "<|tool_call|>",
     .list = {"[", "]"}},
    {.syntax = ToolSyntax::kNemotron, .arguments = kWholeJson, .trigger = "<TOOLCALL>", .list = {"[", "]</TOOLCALL>"}},
};

}  // namespace

const CallStyle* find_call_style(ToolSyntax syntax) {
  const auto* style = std::ranges::find(kStyles, syntax, &CallStyle::syntax);
  return style == std::end(kStyles) ? nullptr : style;
}

std::vector<int32_t> special_tokens_of(const CallStyle& style, const TokenIndex& index) {
  std::vector<int32_t> tokens;
  for (const std::string_view text :
       {style.section.open, style.section.close, style.between, style.trigger, style.other_trigger, style.list.close,
        style.name.open, style.name.close, style.end, style.key.open, style.key.close, style.text.open,
        style.text.stops[0]}) {
    index.add_special_tokens_in(text, tokens);
  }
  return tokens;
}

}  // namespace nybble
