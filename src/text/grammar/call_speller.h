#pragma once

// Turns the JSON grammar of tools' arguments into a grammar of calls in a family's own style, so that a model which is
// held to a schema still writes what it was trained to write.

#include <span>

#include "text/grammar/call_styles.h"
#include "text/grammar/grammar_builder.h"
#include "text/grammar/tool_schemas.h"

namespace nybble {

struct CallRules {
  bool several = false;      // one call or more
  bool only_strict = false;  // the other tools take any arguments
};

// A whole answer of calls.
ValueId spell_calls(const CallStyle& style, std::span<const ToolSchema> tools, CallRules rules,
                    GrammarBuilder& builder);

// From a trigger to the end of its call or list. Tools that are not strict take any arguments.
ValueId spell_strict_call(const CallStyle& style, std::span<const ToolSchema> tools, GrammarBuilder& builder);

}  // namespace nybble
