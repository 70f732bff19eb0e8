#include "text/reply/choose_syntax.h"

#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/harmony.h"
#include "text/reply/think_tags.h"
#include "text/reply/thought_channel.h"

namespace nybble {
namespace {

constexpr std::pair<std::string_view, ReasoningSyntax> kReasoningParsers[] = {
    {"deepseek_r1", ReasoningSyntax::kThinkTags}, {"deepseek_v3", ReasoningSyntax::kThinkTags},
    {"gpt_oss", ReasoningSyntax::kHarmony},       {"kimi_k2", ReasoningSyntax::kThinkTags},
    {"minimax", ReasoningSyntax::kThinkTags},     {"minimax_m2", ReasoningSyntax::kThinkTags},
    {"minimax_m3", ReasoningSyntax::kThinkTags},  {"openai_gptoss", ReasoningSyntax::kHarmony},
    {"qwen3", ReasoningSyntax::kThinkTags},       {"gemma4", ReasoningSyntax::kGemma},
};

constexpr std::pair<std::string_view, ToolSyntax> kToolCallParsers[] = {
    {"hermes", ToolSyntax::kHermes},         {"kimi_k2", ToolSyntax::kKimi},
    {"llama3_json", ToolSyntax::kLlamaJson}, {"llama4_json", ToolSyntax::kLlamaJson},
    {"minimax", ToolSyntax::kMiniMax},       {"minimax_m3", ToolSyntax::kMiniMax},
    {"openai", ToolSyntax::kHarmony},        {"qwen3_coder", ToolSyntax::kQwen3Coder},
    {"qwen3_xml", ToolSyntax::kQwen3Coder},  {"gemma4", ToolSyntax::kGemma},
};

// Tags that only one family has. Fine-tunes of Llama keep its token while they learn <tool_call>, so it comes last.
constexpr std::pair<std::string_view, ToolSyntax> kTellingTags[] = {
    {kGemmaCallBegin, ToolSyntax::kGemma},  {kMiniMaxMarker, ToolSyntax::kMiniMax},
    {kKimiSectionBegin, ToolSyntax::kKimi}, {kToolCallBegin, ToolSyntax::kHermes},
    {kPythonTag, ToolSyntax::kLlamaJson},
};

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
  if (mentions(source, kChannelEnd)) return ReasoningSyntax::kGemma;
  if (has_think_tokens(tokenizer) || mentions(source, "</think>") || mentions(source, "</mm:think>"))
    return ReasoningSyntax::kThinkTags;
  return tokenizer.find(kChannelEnd) ? ReasoningSyntax::kGemma : ReasoningSyntax::kNone;
}

// The template comes first, since families with one vocabulary differ in their calls.
ToolSyntax detect_tools(const Tokenizer& tokenizer, std::string_view source) {
  if (speaks_harmony(tokenizer)) return ToolSyntax::kHarmony;
  if (mentions(source, kToolCallBegin) && mentions(source, "<parameter=")) return ToolSyntax::kQwen3Coder;
  for (const auto& [tag, syntax] : kTellingTags) {
    if (mentions(source, tag)) return syntax;
  }
  // Llama 3.2's template has no <|python_tag|>, but this role for the results of calls.
  if (mentions(source, "<|start_header_id|>ipython")) return ToolSyntax::kLlamaJson;
  for (const auto& [tag, syntax] : kTellingTags) {
    if (tokenizer.find(tag)) return syntax;
  }
  return ToolSyntax::kNone;
}

}  // namespace

ReplySyntax choose_syntax(const Tokenizer& tokenizer, std::string_view template_source,
                          std::string_view reasoning_parser, std::string_view tool_call_parser) {
  return {reasoning_parser.empty() ? detect_reasoning(tokenizer, template_source)
                                   : syntax_named(kReasoningParsers, "--reasoning-parser", reasoning_parser),
          tool_call_parser.empty() ? detect_tools(tokenizer, template_source)
                                   : syntax_named(kToolCallParsers, "--tool-call-parser", tool_call_parser)};
}

}  // namespace nybble
