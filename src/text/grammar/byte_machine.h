#pragma once

// The matcher for a Grammar, as a lazily built DFA over bytes. ValueMatcher runs the vocabulary's trie through it to
// compute a mask.

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "text/grammar/cursor.h"

namespace nybble {

// Reads a grammar's output byte by byte, as a deterministic automaton that is built as far as it is used.
//
// JSON shows its nesting, so all readings of a text open and close values at the same bytes. A state is therefore one
// stack with a set of cursors on each level, not a set of stacks, and alternatives add up where they would multiply.
class ByteMachine {
 public:
  using Source = Grammar;
  using StateId = int16_t;
  static constexpr StateId kRefused = -1;

  explicit ByteMachine(const Grammar& grammar) : grammar_(grammar) {}

  StateId start(NodeId root) { return intern({kNone, {{root}}}); }
  StateId next(StateId state, uint8_t byte) {
    const StateId known = transitions_[state][byte];
    return known != kUnknown ? known : learn(state, byte);
  }
  // Whether the output may end here.
  bool is_complete(StateId state);
  // Inside a string, an n for which the state takes every text of up to n characters and no longer one; or else
  // `enough`, if it takes every text of that length.
  std::optional<int32_t> free_characters(StateId state, int32_t enough) const;

  // What a state is to the arrays that are open sets.
  enum class SetRole : uint8_t { kNone, kOpened, kItem };
  SetRole set_role(StateId state) const { return states_[state].set_role; }
  // Whether the innermost value may end here.
  bool may_end(StateId state) { return after_end(state) != kRefused; }

  // Starts the count of work anew. Past kMaxTokenSteps, any call throws an Error and leaves the machine unusable.
  void begin_token() { steps_ = 0; }

  // Once the cache of states is full, forget_all_but() must be called before the next byte.
  bool is_full() const { return states_.size() >= kMaxStates || new_cursors_ >= kMaxNewCursors; }
  // Drops all states but these, which get new ids.
  void forget_all_but(std::span<StateId> kept);

 private:
  static constexpr StateId kNone = -1;
  static constexpr StateId kUnknown = -2;
  static constexpr size_t kMaxStates = 2048;
  static constexpr size_t kMaxNewCursors = 1 << 17;
  // A step is one cursor reading one byte. Sixteen patterns over a vocabulary of 200,000 take under a quarter of this.
  static constexpr size_t kMaxTokenSteps = 32'000'000;

  struct Level {
    StateId parent;  // as it was when this level's value began
    std::vector<Cursor> cursors;

    auto operator<=>(const Level&) const = default;
  };
  struct State {
    const Level* level;
    int32_t depth;
    std::vector<Cursor> children;  // at the start of each node that may begin here
    StateId after_end = kUnknown;
    SetRole set_role = SetRole::kNone;
  };

  void spend(size_t steps);
  StateId intern(const Level& level);
  SetRole find_set_role(const Level& level) const;
  StateId learn(StateId state, uint8_t byte);
  StateId read(std::span<const Cursor> cursors, StateId parent, uint8_t byte);
  StateId after_end(StateId state);
  int32_t depth_under(StateId parent) const { return parent == kNone ? 0 : states_[parent].depth + 1; }

  const Grammar& grammar_;
  std::map<Level, StateId> ids_;
  std::vector<State> states_;
  std::vector<std::array<StateId, 256>> transitions_;
  size_t new_cursors_ = 0;
  size_t steps_ = 0;
  Level scratch_;
};

}  // namespace nybble
