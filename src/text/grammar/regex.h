#pragma once

// Compiles a regular expression into a DFA, for a schema's `pattern` and `format`.

#include <string_view>

#include "text/grammar/automaton.h"

namespace nybble {

// Accepts the texts in which the pattern finds a match. An error's message is worded to follow "the pattern".
Automaton regex_automaton(std::string_view pattern, CompileBudget& budget);

}  // namespace nybble
