#pragma once

#include <cstdint>

namespace nybble {

enum class ReasoningSyntax : uint8_t { kNone, kHarmony, kThinkTags, kGemma };
enum class ToolSyntax : uint8_t { kNone, kHarmony, kHermes, kQwen3Coder, kKimi, kLlamaJson, kMiniMax, kGemma };

// How a model marks the parts of its replies.
struct ReplySyntax {
  ReasoningSyntax reasoning = ReasoningSyntax::kNone;
  ToolSyntax tools = ToolSyntax::kNone;
};

}  // namespace nybble
