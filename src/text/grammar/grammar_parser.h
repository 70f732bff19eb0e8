#pragma once

// Reads the `grammar` of a request into rules, for bound_answer.cpp and for structural tags.

#include <string_view>

#include "text/grammar/rules.h"

namespace nybble {

// As in vLLM, the text is either EBNF as llama.cpp and xgrammar write it, which starts at `root ::=`, or Lark, which
// starts at `start:`. An error names the line.
RuleId parse_grammar(std::string_view text, RuleBuilder& builder);

}  // namespace nybble
