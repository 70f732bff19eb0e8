#pragma once

#include <cstdint>

namespace nybble {

enum class ReasoningSyntax : uint8_t { kNone, kHarmony, kThinkTags };
enum class ToolSyntax : uint8_t { kNone, kHarmony, kHermes, kQwen3Coder, kKimi, kLlamaJson, kMiniMax };

// How a model marks the parts of its replies.
struct ReplySyntax {
  ReasoningSyntax reasoning = ReasoningSyntax::kNone;
  ToolSyntax tools = ToolSyntax::kNone;
};

}  // namespace nybble
