#include "text/grammar/regex.h"

#include <algorithm>

#include "text/grammar/regex_parser.h"

namespace nybble {
namespace {

// The nondeterministic automaton of a regex, and the sets of its states that make a deterministic one.
class SubsetBuilder {
 public:
  explicit SubsetBuilder(CompileBudget& budget) : budget_(budget) {}

  Automaton build(const Regex& regex) {
    const int32_t end = add_state({});
    const int32_t start = add(regex, end);
    last_visit_.resize(states_.size());
    return Automaton::explore(closure({start}), budget_, [&](const Subset& subset, const auto& add_edge) {
      const std::vector<char32_t> cuts = cuts_of(subset);
      for (size_t i = 1; i < cuts.size(); ++i) {
        Subset next = after(subset, cuts[i - 1]);
        if (!next.empty()) add_edge(cuts[i - 1], cuts[i] - 1, std::move(next));
      }
      return std::ranges::binary_search(subset, end);
    });
  }

 private:
  using Subset = std::vector<int32_t>;

  struct State {
    std::vector<int32_t> next;
    const CharacterSet* reads = nullptr;  // null if it moves on without reading
  };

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
  Subset closure(Subset pending) {
    ++visit_;
    Subset reached;
    while (!pending.empty()) {
      budget_.spend(1);
      const int32_t id = pending.back();
      pending.pop_back();
      if (std::exchange(last_visit_[id], visit_) == visit_) continue;
      const State& state = states_[id];
      if (state.reads != nullptr || state.next.empty()) {
        reached.push_back(id);
      } else {
        pending.insert(pending.end(), state.next.begin(), state.next.end());
      }
    }
    std::ranges::sort(reached);
    return reached;
  }

  // Between two cuts, all characters lead to the same states.
  std::vector<char32_t> cuts_of(const Subset& subset) {
    std::vector<char32_t> cuts;
    for (const int32_t id : subset) {
      if (states_[id].reads == nullptr) continue;
      budget_.spend(states_[id].reads->size());
      for (const auto& [first, last] : *states_[id].reads) cuts.insert(cuts.end(), {first, last + 1});
    }
    const size_t ranges = cuts.size() / 2;
    std::ranges::sort(cuts);
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
    // Each cut is tried on each range, at a small part of the cost of other steps.
    budget_.spend(cuts.size() * ranges / 16);
    return cuts;
  }

  Subset after(const Subset& subset, char32_t character) {
    const auto holds = [&](const auto& range) { return range.first <= character && character <= range.second; };
    Subset next;
    for (const int32_t id : subset) {
      const State& state = states_[id];
      if (state.reads != nullptr && std::ranges::any_of(*state.reads, holds)) next.push_back(state.next.front());
    }
    return closure(std::move(next));
  }

  CompileBudget& budget_;
  std::vector<State> states_;
  std::vector<int32_t> last_visit_;
  int32_t visit_ = 0;
};

}  // namespace

Automaton regex_automaton(std::string_view pattern, CompileBudget& budget) {
  budget.spend(8 * pattern.size());
  return SubsetBuilder(budget).build(parse_regex(pattern));
}

}  // namespace nybble
