#include "text/grammar/rule_machine.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/interruption.h"

namespace nybble {

std::optional<int32_t> RuleMachine::free_characters(StateId state, int32_t enough) const {
  const std::vector<Item>& readers = states_[state]->readers;
  if (readers.size() != 1 || readers.front().in_json == ByteMachine::kRefused) return std::nullopt;
  return json_.free_characters(readers.front().in_json, enough);
}

void RuleMachine::begin_token() {
  steps_ = 0;
  json_.begin_token();
}

void RuleMachine::forget_all_but(std::span<StateId> kept) {
  std::vector<State> states;
  std::vector<ByteMachine::StateId> in_json;
  std::vector<bool> needed(origins_.size());
  const auto need = [&](const Item& item) {
    if (item.origin >= 0) needed[item.origin] = true;
    if (item.in_json != ByteMachine::kRefused) in_json.push_back(item.in_json);
  };
  for (const StateId id : kept) std::ranges::for_each(states.emplace_back(*states_[id]).readers, need);
  // An origin refers only to older ones.
  for (size_t id = origins_.size(); id-- > 0;) {
    if (!needed[id]) continue;
    for (const auto& [rule, item] : *origins_[id]) need(item);
  }
  json_.forget_all_but(in_json);

  const std::map<Origin, int32_t> old_ids = std::exchange(origin_ids_, {});
  const std::vector<const Origin*> old = std::exchange(origins_, {});
  state_ids_.clear();
  states_.clear();
  transitions_.clear();
  new_items_ = 0;
  std::vector<int32_t> new_ids(old.size());
  auto next_in_json = in_json.begin();
  const auto renumber = [&](Item& item) {
    if (item.origin >= 0) item.origin = new_ids[item.origin];
    if (item.in_json != ByteMachine::kRefused) item.in_json = *next_in_json++;
  };
  for (size_t id = 0; id < old.size(); ++id) {
    if (!needed[id]) continue;
    Origin origin = *old[id];
    for (auto& [rule, item] : origin) renumber(item);
    new_ids[id] = intern(std::move(origin));
  }
  for (size_t index = 0; index < kept.size(); ++index) {
    std::ranges::for_each(states[index].readers, renumber);
    kept[index] = intern(std::move(states[index]));
  }
  if (new_items_ > kMaxKeptItems || json_.is_full())
    fail("the grammar is too ambiguous, or the answer nests too deeply, to be followed any further");
  spend(std::exchange(new_items_, 0));
}

void RuleMachine::spend(size_t steps) {
  constexpr size_t kStepsBetweenChecks = 4096;
  const size_t before = std::exchange(steps_, steps_ + steps);
  if (before / kStepsBetweenChecks == steps_ / kStepsBetweenChecks) return;
  if (steps_ > kMaxTokenSteps)
    fail("the grammar is too complex: its alternatives take over {} steps to check for one token", kMaxTokenSteps);
  Interruption::check();
}

RuleMachine::StateId RuleMachine::learn(StateId state, uint8_t byte) {
  std::vector<Item> moved;
  size_t edges = 0;
  for (Item item : states_[state]->readers) {
    if (item.in_json != ByteMachine::kRefused) {
      item.in_json = json_.next(item.in_json, byte);
      if (item.in_json != ByteMachine::kRefused) moved.push_back(item);
    }
    edges += 1 + network_.nodes[item.node].edges.size();
    for (const RuleNetwork::Edge& edge : network_.nodes[item.node].edges) {
      if (edge.first <= byte && byte <= edge.last) moved.push_back({edge.target, item.origin, item.rule});
    }
  }
  // Trying an edge costs a small part of what other steps do.
  spend(1 + edges / 16);
  const StateId target = moved.empty() ? kRefused : close(std::move(moved));
  return transitions_[state][byte] = target;
}

// The state of all that these items can reach without reading.
RuleMachine::StateId RuleMachine::close(std::vector<Item> pending) {
  using Kind = RuleNetwork::Node::Kind;
  State state;
  std::set<Item> seen;
  std::multimap<RuleId, Item> callers;
  std::set<RuleId> empty_rules;
  size_t open_values = 0;
  while (!pending.empty()) {
    Item item = pending.back();
    pending.pop_back();
    spend(1);
    const RuleNetwork::Node& node = network_.nodes[item.node];
    if (node.kind == Kind::kJson && item.in_json == ByteMachine::kRefused) item.in_json = json_.start(node.target);
    if (node.kind == Kind::kJson && ++open_values > kMaxOpenValues)
      fail("the structural tag has more than {} JSON schemas in one place", kMaxOpenValues);
    if (!node.can_finish || !seen.insert(item).second) continue;
    if (node.kind == Kind::kJson || !node.edges.empty()) state.readers.push_back(item);
    if (node.kind == Kind::kCall) {
      callers.emplace(node.target, Item{node.next.front(), item.origin, item.rule});
      pending.push_back({node.target, kHere, node.target});
      if (!empty_rules.contains(node.target)) continue;
    }
    if (node.kind == Kind::kJson && !json_.is_complete(item.in_json)) continue;
    for (const int32_t next : node.next) pending.push_back({next, item.origin, item.rule});
    if (item.node != RuleNetwork::kEndOfRule) continue;
    state.is_complete = state.is_complete || item.origin == kOutside;
    if (item.origin >= 0) resume_callers(item, pending);
    if (item.origin != kHere) continue;
    empty_rules.insert(item.rule);
    for (auto [caller, end] = callers.equal_range(item.rule); caller != end; ++caller)
      pending.push_back(caller->second);
  }
  if (state.readers.empty() && !state.is_complete) return kRefused;
  if (!callers.empty()) {
    const int32_t origin = intern(Origin(callers.begin(), callers.end()));
    for (Item& item : state.readers) item.origin = item.origin == kHere ? origin : item.origin;
  }
  return intern(std::move(state));
}

void RuleMachine::resume_callers(const Item& ended, std::vector<Item>& pending) const {
  for (auto [rule, caller] :
       std::ranges::equal_range(*origins_[ended.origin], ended.rule, {}, &Origin::value_type::first)) {
    if (caller.origin == kHere) caller.origin = ended.origin;
    pending.push_back(caller);
  }
}

int32_t RuleMachine::intern(Origin origin) {
  std::ranges::sort(origin);
  origin.erase(std::unique(origin.begin(), origin.end()), origin.end());
  const auto [entry, is_new] = origin_ids_.try_emplace(std::move(origin), origins_.size());
  if (is_new) new_items_ += origins_.emplace_back(&entry->first)->size();
  return entry->second;
}

RuleMachine::StateId RuleMachine::intern(State state) {
  std::ranges::sort(state.readers);
  state.readers.erase(std::unique(state.readers.begin(), state.readers.end()), state.readers.end());
  const auto [entry, is_new] = state_ids_.try_emplace(std::move(state), states_.size());
  if (!is_new) return entry->second;
  new_items_ += states_.emplace_back(&entry->first)->readers.size();
  transitions_.emplace_back().fill(kUnknown);
  return entry->second;
}

}  // namespace nybble
