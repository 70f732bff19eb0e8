#pragma once

// Turns a schema's bounds and multipleOf into automata over a number's digits, for the schema compiler.

#include <compare>
#include <optional>

#include "text/grammar/automaton.h"

namespace nybble {

struct NumberRange {
  struct Bound {
    long double value;  // holds any double and any 64-bit integer
    bool exclusive;

    auto operator<=>(const Bound&) const = default;
  };

  std::optional<Bound> lower;
  std::optional<Bound> upper;

  void raise_lower(Bound bound);
  void reduce_upper(Bound bound);
  bool holds(long double value) const;
  auto operator<=>(const NumberRange&) const = default;
};

// Accepts the spellings of JSON numbers in the range. Runs of digits are bounded, so that a model cannot loop on them,
// and only a number without bounds may have an exponent.
Automaton number_automaton(const NumberRange& range, bool integers_only, CompileBudget& budget);

// Accepts decimal numbers, with no exponent, that are multiples of a positive step.
Automaton multiples_automaton(double step, CompileBudget& budget);

}  // namespace nybble
