#pragma once

// The names of the syntaxes for reasoning and tool calls. choose_syntax() picks a pair at start-up, and parsers and
// grammars both go by it.

#include <cstdint>

namespace nybble {

enum class ReasoningSyntax : uint8_t { kNone, kHarmony, kThinkTags, kGemma, kGranite, kMuse };

// calls/syntaxes.h shows what each looks like.
enum class ToolSyntax : uint8_t {
  kNone,
  kHarmony,
  kHermes,
  kQwen3Coder,
  kKimi,
  kLlamaJson,
  kMiniMax,
  kGemma,
  kMiniMaxM2,
  kGlm45,
  kGlm47,
  kMistral,
  kMistralList,
  kGranite,
  kPhi,
  kNemotron,
  kPythonic,
  kDeepSeekV3,
  kDeepSeekV31,
  kDeepSeekV32,
  kDeepSeekV4,
  kDeepSeekV41,
  kMuse,
};

// How a model marks the parts of its replies.
struct ReplySyntax {
  ReasoningSyntax reasoning = ReasoningSyntax::kNone;
  ToolSyntax tools = ToolSyntax::kNone;
  // Of calls that a grammar forces. With none, they are {"name": ..., "arguments": {...}}, or an array of those.
  ToolSyntax forced = ToolSyntax::kNone;
};

}  // namespace nybble
