#include "text/grammar/automaton.h"

#include <algorithm>

#include "text/tokenizer/unicode.h"

namespace nybble {
namespace {

using Edge = Automaton::Edge;
using State = Automaton::State;

// Also joins neighbours that have one target.
std::vector<Edge> without_surrogates(const std::vector<Edge>& edges) {
  std::vector<Edge> kept;
  const auto keep = [&](const Edge& edge) {
    if (edge.first > edge.last) return;
    if (!kept.empty() && kept.back().target == edge.target && kept.back().last + 1 == edge.first) {
      kept.back().last = edge.last;
    } else {
      kept.push_back(edge);
    }
  };
  for (const Edge& edge : edges) {
    keep({edge.first, std::min<char32_t>(edge.last, 0xD7FF), edge.target});
    keep({std::max<char32_t>(edge.first, 0xE000), edge.last, edge.target});
  }
  return kept;
}

void measure_distances(std::vector<State>& states) {
  std::vector<std::vector<int32_t>> sources(states.size());
  std::vector<int32_t> queue;
  for (int32_t id = 0; id < states.size(); ++id) {
    for (const Edge& edge : states[id].edges) sources[edge.target].push_back(id);
    if (!states[id].accepting) continue;
    states[id].distance = 0;
    queue.push_back(id);
  }
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const int32_t source : sources[queue[i]]) {
      if (states[source].distance != kUnbounded) continue;
      states[source].distance = states[queue[i]].distance + 1;
      queue.push_back(source);
    }
  }
}

std::vector<State> trie_of(std::vector<std::u32string> words, CompileBudget& budget) {
  // In sorted order, a word can only share the last edge of a state.
  std::ranges::sort(words);
  std::vector<State> states(1);
  for (const std::u32string& word : words) {
    budget.spend(2 * word.size() + 1);
    int32_t at = 0;
    for (const char32_t symbol : word) {
      if (states[at].edges.empty() || states[at].edges.back().first != symbol) {
        states[at].edges.push_back({symbol, symbol, static_cast<int32_t>(states.size())});
        states.emplace_back();
      }
      at = states[at].edges.back().target;
    }
    states[at].accepting = true;
  }
  return states;
}

}  // namespace

Automaton::Automaton(std::vector<State> states) : states_(std::move(states)) {
  for (State& state : states_) state.edges = without_surrogates(state.edges);
  measure_distances(states_);
  for (State& state : states_) {
    std::erase_if(state.edges, [&](const Edge& edge) { return states_[edge.target].distance == kUnbounded; });
  }
}

Automaton Automaton::of_words(std::vector<std::u32string> words, CompileBudget& budget) {
  return Automaton(trie_of(std::move(words), budget));
}

Automaton Automaton::of_all_but(std::vector<std::u32string> words, CompileBudget& budget) {
  return complement(of_words(std::move(words), budget), budget);
}

Automaton Automaton::complement(const Automaton& automaton, CompileBudget& budget) {
  std::vector<State> states = automaton.states_;
  const auto elsewhere = static_cast<int32_t>(states.size());
  states.emplace_back();
  for (State& state : states) {
    budget.spend(1 + state.edges.size());
    std::vector<Edge> edges;
    char32_t next = 0;
    for (const Edge& edge : state.edges) {
      if (next < edge.first) edges.push_back({next, edge.first - 1, elsewhere});
      edges.push_back(edge);
      next = edge.last + 1;
    }
    edges.push_back({next, kLastCharacter, elsewhere});
    state = {std::move(edges), !state.accepting};
  }
  return Automaton(std::move(states));
}

Automaton Automaton::intersect(const Automaton& left, const Automaton& right, CompileBudget& budget) {
  using Pair = std::pair<int32_t, int32_t>;
  return explore(Pair(0, 0), budget, [&](const Pair& pair, const auto& add_edge) {
    budget.spend(left.states_[pair.first].edges.size());
    for (const Edge& one : left.states_[pair.first].edges) {
      for (const Edge& other : right.edges(pair.second, one.first, one.last)) {
        add_edge(std::max(one.first, other.first), std::min(one.last, other.last), Pair(one.target, other.target));
      }
    }
    return left.states_[pair.first].accepting && right.states_[pair.second].accepting;
  });
}

bool Automaton::accepts(std::u32string_view text) const {
  int32_t at = 0;
  for (const char32_t symbol : text) {
    const std::span<const Edge> found = edges(at, symbol, symbol);
    if (found.empty()) return false;
    at = found.front().target;
  }
  return states_[at].accepting;
}

std::span<const Edge> Automaton::edges(int32_t state, char32_t first, char32_t last) const {
  const std::vector<Edge>& all = states_[state].edges;
  const auto begin = std::ranges::lower_bound(all, first, {}, &Edge::last);
  return {begin, std::ranges::upper_bound(begin, all.end(), last, {}, &Edge::first)};
}

std::u32string characters_of(std::string_view text) {
  std::u32string characters;
  for (size_t position = 0; position < text.size();) characters += next_character(text, position);
  return characters;
}

std::u32string bytes_of(std::string_view text) {
  std::u32string bytes;
  for (const unsigned char byte : text) bytes += byte;
  return bytes;
}

}  // namespace nybble
