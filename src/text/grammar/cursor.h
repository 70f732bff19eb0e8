#pragma once

// A position inside one node of a Grammar. The readers move cursors, and a state of the ByteMachine is a set of them on
// each level.

#include <compare>
#include <cstdint>

#include "text/grammar/grammar.h"

namespace nybble {

// How far the output has come in one node. From any cursor, the node can be completed.
struct Cursor {
  enum class Phase : int32_t {
    kStart,
    kDone,
    // In a string.
    kText,
    kEscape,
    kHexDigits,     // of a character that is not known yet
    kContinuation,  // the same, in UTF-8
    kTail,          // the rest of a character, where all ways to spell it lead to the same state
    kStop,          // in raw text, `missing` bytes into what may be the stop whose index is `code`
    // In an array, an object or the root.
    kOpened,
    kAfterComma,
    kAfterKey,
    kAfterColon,
    kAfterValue,
    kClosing,
  };

  NodeId node = 0;
  Phase phase = Phase::kStart;
  int32_t place = 0;    // a state of the node's automaton, or the index of an item or a member
  int32_t length = 0;   // characters of a string, or white space in a container
  int32_t code = 0;     // the leading bits of a character, or the bytes of an opener that have come
  int32_t missing = 0;  // its digits or bytes that are still to come, or those of a word's closer that have
  int32_t tally = 0;    // an object's count of properties where that is bounded, or the choices that a set has used

  auto operator<=>(const Cursor&) const = default;
};

}  // namespace nybble
