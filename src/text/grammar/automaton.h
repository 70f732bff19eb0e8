#pragma once

// Deterministic finite automata, which describe the leaves of a grammar: a string's pattern, a number's range, a set of
// words. regex.h and numbers.h build them, and the readers step through them.

#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "text/grammar/budget.h"

namespace nybble {

inline constexpr int32_t kUnbounded = std::numeric_limits<int32_t>::max();
inline constexpr char32_t kLastCharacter = 0x10FFFF;

// A deterministic automaton over characters or bytes, which starts in state 0. No edge holds a surrogate, and every
// edge leads on to an accepting state.
class Automaton {
 public:
  struct Edge {
    char32_t first;
    char32_t last;
    int32_t target;
  };
  struct State {
    std::vector<Edge> edges;  // in order
    bool accepting = false;
    int32_t distance = kUnbounded;  // to the nearest accepting state
  };

  static Automaton of_any_text() { return Automaton({State{{{0, kLastCharacter, 0}}, true}}); }
  static Automaton of_words(std::vector<std::u32string> words, CompileBudget& budget);
  static Automaton of_all_but(std::vector<std::u32string> words, CompileBudget& budget);
  static Automaton complement(const Automaton& automaton, CompileBudget& budget);
  static Automaton intersect(const Automaton& left, const Automaton& right, CompileBudget& budget);

  // Makes a state of each key that can be reached. expand(key, add_edge) calls add_edge(first, last, next_key) for
  // ascending ranges, and returns whether the key accepts.
  template <typename Key, typename Expand>
  static Automaton explore(Key start, CompileBudget& budget, const Expand& expand) {
    std::map<Key, int32_t> ids;
    std::vector<const Key*> keys = {&ids.emplace(std::move(start), 0).first->first};
    std::vector<State> states;
    while (states.size() < keys.size()) {
      State state;
      state.accepting = expand(*keys[states.size()], [&](char32_t first, char32_t last, Key next) {
        budget.spend(2);
        const auto [entry, is_new] = ids.try_emplace(std::move(next), keys.size());
        if (is_new) keys.push_back(&entry->first);
        state.edges.push_back({first, last, entry->second});
      });
      states.push_back(std::move(state));
    }
    return Automaton(std::move(states));
  }

  const std::vector<State>& states() const { return states_; }
  bool accepts_nothing() const { return states_[0].distance == kUnbounded; }
  bool accepts(std::u32string_view text) const;
  // The state's edges that hold any of first .. last.
  std::span<const Edge> edges(int32_t state, char32_t first, char32_t last) const;

 private:
  explicit Automaton(std::vector<State> states);

  std::vector<State> states_;
};

// Of valid UTF-8.
std::u32string characters_of(std::string_view text);
std::u32string bytes_of(std::string_view text);

}  // namespace nybble
