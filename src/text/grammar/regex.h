#pragma once

#include <string_view>

#include "text/grammar/automaton.h"

namespace nybble {

// Accepts the texts in which the pattern finds a match. An error's message goes on from "the pattern".
Automaton regex_automaton(std::string_view pattern, CompileBudget& budget);

}  // namespace nybble
