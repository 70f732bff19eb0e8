#pragma once

#include <memory>
#include <string_view>

#include "text/reply/calls/call_parser.h"
#include "text/reply/calls/tool_schemas.h"

namespace nybble {

inline constexpr std::string_view kToolCallBegin = "<tool_call>";
inline constexpr std::string_view kToolCallEnd = "</tool_call>";
inline constexpr std::string_view kKimiSectionBegin = "<|tool_calls_section_begin|>";
inline constexpr std::string_view kPythonTag = "<|python_tag|>";
inline constexpr std::string_view kMiniMaxMarker = "]<]minimax[>[";
inline constexpr std::string_view kGemmaCallBegin = "<|tool_call>";

// <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
std::unique_ptr<CallParser> hermes_calls(ReplyWriter& writer);

// <tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>
std::unique_ptr<CallParser> qwen3_coder_calls(ReplyWriter& writer, const ToolSchemas& tools);

// <|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>{...}<|tool_call_end|>, inside a section.
std::unique_ptr<CallParser> kimi_calls(ReplyWriter& writer);

// {"name": NAME, "parameters": {...}} at the start of the answer, or after <|python_tag|>.
std::unique_ptr<CallParser> llama_calls(ReplyWriter& writer, const ToolSchemas& tools);

// <tool_call><invoke name="NAME"><KEY>VALUE</KEY>...</invoke></tool_call>, with a marker before every tag.
std::unique_ptr<CallParser> minimax_calls(ReplyWriter& writer, const ToolSchemas& tools);

// <|tool_call>call:NAME{KEY:VALUE,...}<tool_call|>, with values as in JSON, but strings raw between two <|"|>.
std::unique_ptr<CallParser> gemma_calls(ReplyWriter& writer, const ToolSchemas& tools);

// An answer that is {"name": NAME, "arguments": {...}}, or an array of those.
std::unique_ptr<CallParser> forced_calls(ReplyWriter& writer);

}  // namespace nybble
