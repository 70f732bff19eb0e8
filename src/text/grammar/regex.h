#pragma once

// Compiles a regular expression into a DFA, for a schema's `pattern` and `format`, and for a request's `regex`.

#include <string_view>

#include "text/grammar/automaton.h"
#include "text/grammar/regex_parser.h"

namespace nybble {

// An error's message is worded to follow "the pattern".
Automaton regex_automaton(std::string_view pattern, CompileBudget& budget, RegexMatch match = RegexMatch::kAnywhere);

}  // namespace nybble
