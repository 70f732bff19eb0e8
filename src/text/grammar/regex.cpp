#include "text/grammar/regex.h"

#include <algorithm>
#include <set>

namespace nybble {
namespace {

// The nondeterministic automaton of a regex, and the sets of its states that make a deterministic one.
//
// A look-ahead has a deterministic automaton of its own for the rest of the text. A path that passes it carries a state
// of that automaton along, as a promise that it must have kept at the end.
class SubsetBuilder {
 public:
  explicit SubsetBuilder(CompileBudget& budget) : budget_(budget) {}

  Automaton build(const Regex& regex, bool at_text_start) {
    const int32_t end = add_state({});
    const int32_t start = add(regex, end);
    last_visit_.resize(states_.size());
    return Automaton::explore(
        closure({{start}}, at_text_start), budget_, [&](const Subset& subset, const auto& add_edge) {
          const std::vector<char32_t> cuts = cuts_of(subset);
          for (size_t i = 1; i < cuts.size(); ++i) {
            Subset next = after(subset, cuts[i - 1]);
            if (!next.empty()) add_edge(cuts[i - 1], cuts[i] - 1, std::move(next));
          }
          const auto is_kept = [&](const Promise& promise) { return state_of(promise).accepting; };
          return std::ranges::any_of(subset, [&](const Path& path) {
            return path.state == end && std::ranges::all_of(path.promises, is_kept);
          });
        });
  }

 private:
  using Promise = std::pair<int32_t, int32_t>;  // an index into `aheads_`, and a state of that

  struct Path {
    int32_t state;
    std::vector<Promise> promises;  // sorted

    auto operator<=>(const Path&) const = default;
  };
  using Subset = std::vector<Path>;

  struct State {
    std::vector<int32_t> next;
    const CharacterSet* reads = nullptr;  // null if it moves on without reading
    const Regex* asserts = nullptr;
  };

  const Automaton::State& state_of(const Promise& promise) const {
    return aheads_[promise.first].states()[promise.second];
  }

  int32_t add_state(State state) {
    budget_.spend(2 + state.next.size());
    states_.push_back(std::move(state));
    return states_.size() - 1;
  }

  // Gives a state that reads the regex and goes on to `next`.
  int32_t add(const Regex& regex, int32_t next) {
    budget_.spend(1);
    if (regex.kind == Regex::Kind::kCharacter) return add_state({{next}, &regex.characters});
    if (regex.kind == Regex::Kind::kRepeat) return add_repeat(regex, next);
    if (regex.kind == Regex::Kind::kTextStart || regex.kind == Regex::Kind::kAhead ||
        regex.kind == Regex::Kind::kNotAhead)
      return add_state({{next}, nullptr, &regex});
    if (regex.kind == Regex::Kind::kSequence) {
      for (auto part = regex.parts.rbegin(); part != regex.parts.rend(); ++part) next = add(*part, next);
      return next;
    }
    State fork;
    for (const Regex& part : regex.parts) fork.next.push_back(add(part, next));
    return add_state(std::move(fork));
  }

  int32_t add_repeat(const Regex& regex, int32_t next) {
    const Regex& part = regex.parts.front();
    int32_t start = next;
    if (regex.most == kUnbounded) {
      start = add_state({{next}});
      const int32_t again = add(part, start);
      states_[start].next.push_back(again);
    } else {
      for (int32_t i = regex.least; i < regex.most; ++i) start = add_state({{add(part, start), next}});
    }
    for (int32_t i = 0; i < regex.least; ++i) start = add(part, start);
    return start;
  }

  // The end and the reading states that can be reached without reading.
  Subset closure(Subset pending, bool at_text_start) {
    ++visit_;
    std::set<Path> seen;  // of those with promises
    Subset reached;
    while (!pending.empty()) {
      Path path = std::move(pending.back());
      pending.pop_back();
      budget_.spend(1 + path.promises.size());
      if (path.promises.empty() ? std::exchange(last_visit_[path.state], visit_) == visit_ : !seen.insert(path).second)
        continue;
      const State& state = states_[path.state];
      if (state.reads != nullptr || state.next.empty()) {
        reached.push_back(std::move(path));
      } else if (state.asserts == nullptr || passes(*state.asserts, at_text_start, path.promises)) {
        budget_.spend(state.next.size() * path.promises.size());
        for (const int32_t next : state.next) pending.push_back({next, path.promises});
      }
    }
    std::ranges::sort(reached);
    return reached;
  }

  bool passes(const Regex& assertion, bool at_text_start, std::vector<Promise>& promises) {
    if (assertion.kind == Regex::Kind::kTextStart) return at_text_start;
    const auto [entry, is_new] = ahead_indices_.try_emplace({&assertion, at_text_start}, aheads_.size());
    if (is_new) {
      Automaton rest = SubsetBuilder(budget_).build(assertion.parts.front(), at_text_start);
      aheads_.push_back(assertion.kind == Regex::Kind::kAhead ? std::move(rest) : Automaton::complement(rest, budget_));
    }
    add_promise({entry->second, 0}, promises);
    return !aheads_[entry->second].accepts_nothing();
  }

  // One that any text keeps is left out.
  void add_promise(const Promise& promise, std::vector<Promise>& promises) const {
    const Automaton::State& state = state_of(promise);
    const std::vector<Automaton::Edge>& edges = state.edges;
    // The surrogates cut the characters in two.
    const bool takes_all = edges.size() == 2 && edges[0].first == 0 && edges[0].last == 0xD7FF &&
                           edges[1].first == 0xE000 && edges[1].last == kLastCharacter;
    if (state.accepting && takes_all && edges[0].target == promise.second && edges[1].target == promise.second) return;
    const auto place = std::ranges::lower_bound(promises, promise);
    if (place == promises.end() || *place != promise) promises.insert(place, promise);
  }

  // Between two cuts, all characters lead to the same states.
  std::vector<char32_t> cuts_of(const Subset& subset) {
    std::vector<char32_t> cuts;
    for (const Path& path : subset) {
      const CharacterSet* reads = states_[path.state].reads;
      if (reads == nullptr) continue;
      for (const auto& [first, last] : *reads) cuts.insert(cuts.end(), {first, last + 1});
      const size_t own = cuts.size();
      for (const Promise& promise : path.promises) {
        for (const Automaton::Edge& edge : state_of(promise).edges)
          cuts.insert(cuts.end(), {edge.first, edge.last + 1});
      }
      budget_.spend(reads->size() + (cuts.size() - own) / 2);
    }
    std::ranges::sort(cuts);
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
    // Each cut is tried on each path, at a small part of the cost of other steps.
    budget_.spend(cuts.size() * subset.size() / 16);
    return cuts;
  }

  Subset after(const Subset& subset, char32_t character) {
    Subset next;
    for (const Path& path : subset) {
      const State& state = states_[path.state];
      if (state.reads == nullptr) continue;
      const auto range = std::ranges::lower_bound(*state.reads, character, {}, &CharacterSet::value_type::second);
      if (range == state.reads->end() || range->first > character) continue;
      budget_.spend(path.promises.size());
      Path moved = {state.next.front()};
      const bool is_alive = std::ranges::all_of(path.promises, [&](const Promise& promise) {
        const std::span<const Automaton::Edge> edges =
            aheads_[promise.first].edges(promise.second, character, character);
        if (!edges.empty()) add_promise({promise.first, edges.front().target}, moved.promises);
        return !edges.empty();
      });
      if (is_alive) next.push_back(std::move(moved));
    }
    return closure(std::move(next), false);
  }

  CompileBudget& budget_;
  std::vector<State> states_;
  std::vector<Automaton> aheads_;
  std::map<std::pair<const Regex*, bool>, int32_t> ahead_indices_;
  std::vector<int32_t> last_visit_;
  int32_t visit_ = 0;
};

}  // namespace

Automaton regex_automaton(std::string_view pattern, CompileBudget& budget, RegexMatch match) {
  budget.spend(8 * pattern.size());
  return SubsetBuilder(budget).build(parse_regex(pattern, match), true);
}

}  // namespace nybble
