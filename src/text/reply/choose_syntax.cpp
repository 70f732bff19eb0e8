#include "text/reply/choose_syntax.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/harmony.h"
#include "text/reply/muse_messages.h"
#include "text/reply/think_tags.h"
#include "text/reply/thought_channel.h"

namespace nybble {
namespace {

constexpr std::pair<std::string_view, ReasoningSyntax> kReasoningParsers[] = {
    {"deepseek_r1", ReasoningSyntax::kThinkTags}, {"deepseek_v3", ReasoningSyntax::kThinkTags},
    {"deepseek_v4", ReasoningSyntax::kThinkTags}, {"deepseek_v41", ReasoningSyntax::kThinkTags},
    {"gemma4", ReasoningSyntax::kGemma},          {"glm45", ReasoningSyntax::kThinkTags},
    {"glm47", ReasoningSyntax::kThinkTags},       {"gpt_oss", ReasoningSyntax::kHarmony},
    {"granite", ReasoningSyntax::kGranite},       {"granite_thinking_parser", ReasoningSyntax::kThinkTags},
    {"kimi_k2", ReasoningSyntax::kThinkTags},     {"minimax", ReasoningSyntax::kThinkTags},
    {"minimax_m2", ReasoningSyntax::kThinkTags},  {"minimax_m3", ReasoningSyntax::kThinkTags},
    {"mistral", ReasoningSyntax::kThinkTags},     {"muse", ReasoningSyntax::kMuse},
    {"muse_glimmer", ReasoningSyntax::kMuse},     {"nemotron_v3", ReasoningSyntax::kThinkTags},
    {"openai_gptoss", ReasoningSyntax::kHarmony}, {"qwen3", ReasoningSyntax::kThinkTags},
};

constexpr std::pair<std::string_view, ToolSyntax> kToolCallParsers[] = {
    {"deepseek_v3", ToolSyntax::kDeepSeekV3},
    {"deepseek_v31", ToolSyntax::kDeepSeekV31},
    {"deepseek_v32", ToolSyntax::kDeepSeekV32},
    {"deepseek_v4", ToolSyntax::kDeepSeekV4},
    {"deepseek_v41", ToolSyntax::kDeepSeekV41},
    {"gemma4", ToolSyntax::kGemma},
    {"glm45", ToolSyntax::kGlm45},
    {"glm47", ToolSyntax::kGlm47},
    {"granite", ToolSyntax::kGranite},
    {"granite4", ToolSyntax::kHermes},
    {"granite_toolcall_parser", ToolSyntax::kQwen3Coder},
    {"hermes", ToolSyntax::kHermes},
    {"kimi_k2", ToolSyntax::kKimi},
    {"llama3_json", ToolSyntax::kLlamaJson},
    {"llama4_json", ToolSyntax::kLlamaJson},
    {"llama4_pythonic", ToolSyntax::kPythonic},
    {"minimax", ToolSyntax::kMiniMax},
    {"minimax_m2", ToolSyntax::kMiniMaxM2},
    {"minimax_m3", ToolSyntax::kMiniMax},
    {"mistral", ToolSyntax::kMistral},
    {"muse", ToolSyntax::kMuse},
    {"muse_glimmer", ToolSyntax::kMuse},
    {"nemotron_json", ToolSyntax::kNemotron},
    {"openai", ToolSyntax::kHarmony},
    {"phi4_mini_json", ToolSyntax::kPhi},
    {"pythonic", ToolSyntax::kPythonic},
    {"qwen3_coder", ToolSyntax::kQwen3Coder},
    {"qwen3_json", ToolSyntax::kHermes},
    {"qwen3_xml", ToolSyntax::kQwen3Coder},
};

// A syntax that a template shows by having both texts, or a vocabulary by having them as tokens.
struct Sign {
  ToolSyntax syntax;
  std::string_view text;
  std::string_view other = text;
};

// The first that fits counts. Fine-tunes of Llama keep its tokens while they learn <tool_call>, so those come last.
constexpr Sign kSigns[] = {
    {ToolSyntax::kGemma, kGemmaCallBegin},
    {ToolSyntax::kMiniMax, kMiniMaxMarker},
    {ToolSyntax::kMiniMaxM2, "<minimax:tool_call>"},
    {ToolSyntax::kMuse, "<atem:invoke"},
    {ToolSyntax::kKimi, kKimiSectionBegin},
    {ToolSyntax::kDeepSeekV32, "｜DSML｜", "function_calls>"},
    {ToolSyntax::kDeepSeekV41, "｜DSML｜ calls>"},
    {ToolSyntax::kDeepSeekV4, "｜DSML｜"},
    {ToolSyntax::kDeepSeekV3, "<｜tool▁sep｜>", "```json"},
    {ToolSyntax::kDeepSeekV31, "<｜tool▁sep｜>"},
    {ToolSyntax::kGlm45, kToolCallBegin, "</arg_key>\n<arg_value>"},
    {ToolSyntax::kGlm47, kToolCallBegin, "<arg_key>"},
    {ToolSyntax::kQwen3Coder, kToolCallBegin, "<parameter="},
    {ToolSyntax::kNemotron, "<TOOLCALL>"},
    {ToolSyntax::kPhi, "functools["},
    {ToolSyntax::kPhi, "<|tool|>", "<|/tool|>"},
    {ToolSyntax::kGranite, "<|tool_call|>"},
    {ToolSyntax::kHermes, kToolCallBegin},
    {ToolSyntax::kMistral, "[TOOL_CALLS]", "[ARGS]"},
    {ToolSyntax::kMistralList, "[TOOL_CALLS]"},
    // The example with which Meta's prompts ask for Python.
    {ToolSyntax::kPythonic, "[func_name1("},
    {ToolSyntax::kLlamaJson, kPythonTag},
    // The templates of Llama 3.2 and 4 have no <|python_tag|>, but this role for the results of calls.
    {ToolSyntax::kLlamaJson, "<|start_header_id|>ipython"},
    {ToolSyntax::kLlamaJson, "<|header_start|>ipython"},
};

// Forms that share a parser. Which of them a grammar writes depends on the model, whatever the flag says.
constexpr std::pair<ToolSyntax, ToolSyntax> kTwins[] = {
    {ToolSyntax::kGlm45, ToolSyntax::kGlm47},
    {ToolSyntax::kMistral, ToolSyntax::kMistralList},
    {ToolSyntax::kDeepSeekV3, ToolSyntax::kDeepSeekV31},
};

// Their forced calls are plain JSON, which is close to what they write anyway or, in Muse, needs no header.
constexpr ToolSyntax kForcedAsJson[] = {ToolSyntax::kHarmony, ToolSyntax::kHermes, ToolSyntax::kKimi,
                                        ToolSyntax::kLlamaJson, ToolSyntax::kMuse};

auto syntax_named(const auto& parsers, std::string_view flag, std::string_view name) {
  std::vector<std::string> known;
  for (const auto& [parser, syntax] : parsers) {
    if (parser == ascii_lower(name)) return syntax;
    known.emplace_back(parser);
  }
  fail("{} '{}' is unknown; the known ones are {}", flag, escape_controls(name), join(known));
}

bool mentions(std::string_view source, std::string_view text) { return source.find(text) != std::string_view::npos; }

ReasoningSyntax detect_reasoning(const Tokenizer& tokenizer, std::string_view source) {
  if (speaks_harmony(tokenizer)) return ReasoningSyntax::kHarmony;
  if (speaks_muse(tokenizer) || mentions(source, "to=self<|message|>")) return ReasoningSyntax::kMuse;
  if (mentions(source, "Here is my thought process:") || mentions(source, "<response></response>"))
    return ReasoningSyntax::kGranite;
  if (mentions(source, kChannelEnd)) return ReasoningSyntax::kGemma;
  const auto is_mentioned = [&](const TagPair& pair) { return mentions(source, pair.close); };
  if (has_think_tokens(tokenizer) || std::ranges::any_of(kThinkTagPairs, is_mentioned))
    return ReasoningSyntax::kThinkTags;
  return tokenizer.find(kChannelEnd) ? ReasoningSyntax::kGemma : ReasoningSyntax::kNone;
}

// The template comes first, since families with one vocabulary differ in their calls.
ToolSyntax detect_tools(const Tokenizer& tokenizer, std::string_view source) {
  if (speaks_harmony(tokenizer)) return ToolSyntax::kHarmony;
  for (const Sign& sign : kSigns) {
    if (mentions(source, sign.text) && mentions(source, sign.other)) return sign.syntax;
  }
  for (const Sign& sign : kSigns) {
    if (tokenizer.find(sign.text) && tokenizer.find(sign.other)) return sign.syntax;
  }
  return speaks_muse(tokenizer) ? ToolSyntax::kMuse : ToolSyntax::kNone;
}

ToolSyntax choose_tools(const Tokenizer& tokenizer, std::string_view source, std::string_view parser) {
  const ToolSyntax detected = detect_tools(tokenizer, source);
  if (parser.empty()) return detected;
  const ToolSyntax named = syntax_named(kToolCallParsers, "--tool-call-parser", parser);
  const auto are_twins = [&](const auto& twins) {
    return twins == std::pair(named, detected) || twins == std::pair(detected, named);
  };
  return std::ranges::any_of(kTwins, are_twins) ? detected : named;
}

}  // namespace

ReplySyntax choose_syntax(const Tokenizer& tokenizer, std::string_view template_source,
                          std::string_view reasoning_parser, std::string_view tool_call_parser) {
  const ReasoningSyntax reasoning = reasoning_parser.empty()
                                        ? detect_reasoning(tokenizer, template_source)
                                        : syntax_named(kReasoningParsers, "--reasoning-parser", reasoning_parser);
  const ToolSyntax tools = choose_tools(tokenizer, template_source, tool_call_parser);
  return {reasoning, tools, std::ranges::count(kForcedAsJson, tools) > 0 ? ToolSyntax::kNone : tools};
}

}  // namespace nybble
