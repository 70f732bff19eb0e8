#pragma once

// The tool-call syntaxes: a parser for each, and the tags that mark them. ReplySplitter makes the parser, and
// choose_syntax.cpp knows a model's syntax by the tags.

#include <memory>
#include <string_view>
#include <utility>

#include "text/reply/calls/call_parser.h"
#include "text/reply/calls/tool_schemas.h"
#include "text/reply/syntax.h"

namespace nybble {

inline constexpr std::string_view kToolCallBegin = "<tool_call>";
inline constexpr std::string_view kToolCallEnd = "</tool_call>";
inline constexpr std::string_view kKimiSectionBegin = "<|tool_calls_section_begin|>";
inline constexpr std::string_view kPythonTag = "<|python_tag|>";
inline constexpr std::string_view kMiniMaxMarker = "]<]minimax[>[";
inline constexpr std::string_view kGemmaCallBegin = "<|tool_call>";

// The tag with which these models may go from their reasoning straight to a call. Empty if they have none.
constexpr std::string_view tag_that_ends_reasoning(ToolSyntax syntax) {
  using enum ToolSyntax;
  constexpr std::pair<ToolSyntax, std::string_view> kTags[] = {
      {kHermes, kToolCallBegin},
      {kQwen3Coder, kToolCallBegin},
      {kGlm45, kToolCallBegin},
      {kGlm47, kToolCallBegin},
      {kKimi, kKimiSectionBegin},
      {kGemma, kGemmaCallBegin},
      {kMiniMax, kMiniMaxMarker},
      {kMiniMaxM2, "<minimax:tool_call>"},
      {kMistral, "[TOOL_CALLS]"},
      {kMistralList, "[TOOL_CALLS]"},
      {kGranite, "<|tool_call|>"},
      {kNemotron, "<TOOLCALL>"},
      {kDeepSeekV3, "<｜tool▁calls▁begin｜>"},
      {kDeepSeekV31, "<｜tool▁calls▁begin｜>"},
      {kDeepSeekV32, "<｜DSML｜function_calls>"},
      {kDeepSeekV4, "<｜DSML｜tool_calls>"},
      {kDeepSeekV41, "<｜DSML｜ calls>"},
  };
  for (const auto& [owner, tag] : kTags) {
    if (owner == syntax) return tag;
  }
  return "";
}

// <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
std::unique_ptr<CallParser> hermes_calls(ReplyWriter& writer);
// A list of such objects after Granite 3's <|tool_call|>, after Phi's functools, or in Nemotron 2's <TOOLCALL>.
std::unique_ptr<CallParser> granite_calls(ReplyWriter& writer);
std::unique_ptr<CallParser> phi_calls(ReplyWriter& writer);
std::unique_ptr<CallParser> nemotron_calls(ReplyWriter& writer);

// [TOOL_CALLS]NAME[ARGS]{...} for each call, or in older models one [TOOL_CALLS] before such a list.
std::unique_ptr<CallParser> mistral_calls(ReplyWriter& writer);

// <tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>
std::unique_ptr<CallParser> qwen3_coder_calls(ReplyWriter& writer, const ToolSchemas& tools);
// <minimax:tool_call><invoke name="NAME"><parameter name="KEY">VALUE</parameter>...</invoke>...</minimax:tool_call>
std::unique_ptr<CallParser> minimax_m2_calls(ReplyWriter& writer, const ToolSchemas& tools);
// The same in <atem:function_calls>, with atem: in every tag.
std::unique_ptr<CallParser> muse_calls(ReplyWriter& writer, const ToolSchemas& tools);
// The same in <｜DSML｜function_calls> and in <｜DSML｜tool_calls>, where each parameter says if it is a string.
std::unique_ptr<CallParser> deepseek_v32_calls(ReplyWriter& writer, const ToolSchemas& tools);
std::unique_ptr<CallParser> deepseek_v4_calls(ReplyWriter& writer, const ToolSchemas& tools);
// The same in <｜DSML｜ calls>, with such a space in every tag.
std::unique_ptr<CallParser> deepseek_v41_calls(ReplyWriter& writer, const ToolSchemas& tools);

// <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>, on several lines before GLM-4.7.
std::unique_ptr<CallParser> glm_calls(ReplyWriter& writer, const ToolSchemas& tools);

// <|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>{...}<|tool_call_end|>, inside a section.
std::unique_ptr<CallParser> kimi_calls(ReplyWriter& writer);
// <｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>, inside a section. Before V3.1, "function" stands in
// the place of the name, and the name and a fenced block of JSON in that of the arguments.
std::unique_ptr<CallParser> deepseek_calls(ReplyWriter& writer);

// [NAME(KEY=VALUE, ...), ...] at the start of the answer, with Python's literals.
std::unique_ptr<CallParser> pythonic_calls(ReplyWriter& writer, const ToolSchemas& tools);

// {"name": NAME, "parameters": {...}} at the start of the answer, or after <|python_tag|>.
std::unique_ptr<CallParser> llama_calls(ReplyWriter& writer, const ToolSchemas& tools);

// <tool_call><invoke name="NAME"><KEY>VALUE</KEY>...</invoke></tool_call>, with a marker before every tag.
std::unique_ptr<CallParser> minimax_calls(ReplyWriter& writer, const ToolSchemas& tools);

// <|tool_call>call:NAME{KEY:VALUE,...}<tool_call|>, with values as in JSON, but strings raw between two <|"|>.
std::unique_ptr<CallParser> gemma_calls(ReplyWriter& writer, const ToolSchemas& tools);

// An answer that is {"name": NAME, "arguments": {...}}, or an array of those.
std::unique_ptr<CallParser> forced_calls(ReplyWriter& writer);

}  // namespace nybble
