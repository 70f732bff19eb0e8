#pragma once

// Turns the JSON grammar of tools' arguments into a grammar of calls in a family's own style, so that a model which is
// held to a schema still writes what it was trained to write.

#include <span>

#include "text/grammar/call_styles.h"
#include "text/grammar/grammar_builder.h"
#include "text/grammar/tool_schemas.h"

namespace nybble {

// A whole answer of one call or, with `several`, of one or more.
ValueId spell_forced_calls(const CallStyle& style, std::span<const ToolSchema> tools, bool several,
                           GrammarBuilder& builder);

// From a trigger to the end of its call or list. Tools that are not strict take any arguments.
ValueId spell_strict_call(const CallStyle& style, std::span<const ToolSchema> tools, GrammarBuilder& builder);

}  // namespace nybble
