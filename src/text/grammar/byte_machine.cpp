#include "text/grammar/byte_machine.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/interruption.h"
#include "text/grammar/node_reader.h"

namespace nybble {
namespace {

void sort_unique(std::vector<Cursor>& cursors) {
  std::ranges::sort(cursors);
  cursors.erase(std::unique(cursors.begin(), cursors.end()), cursors.end());
}

}  // namespace

bool ByteMachine::is_complete(StateId state) {
  while (state != kRefused && states_[state].depth > 0) state = after_end(state);
  return state != kRefused && states_[state].level->cursors.front().phase == Cursor::Phase::kDone;
}

std::optional<int32_t> ByteMachine::free_characters(StateId state, int32_t enough) const {
  int32_t most = 0;
  bool all_free = true;
  for (const Cursor& cursor : states_[state].level->cursors) {
    if (cursor.phase != Cursor::Phase::kText) return std::nullopt;
    const auto& string = std::get<StringNode>(grammar_.node(cursor.node));
    if (string.freedom == StringNode::Freedom::kNone) {
      all_free = false;
    } else {
      most = std::max(most, string.max_length - cursor.length);
    }
  }
  return all_free || most >= enough ? std::optional(std::min(most, enough)) : std::nullopt;
}

void ByteMachine::forget_all_but(std::span<StateId> kept) {
  const std::map<Level, StateId> old_levels = std::exchange(ids_, {});
  const std::vector<State> old = std::exchange(states_, {});
  transitions_.clear();
  std::vector<bool> needed(old.size());
  for (StateId id : kept) {
    for (; id != kNone && !needed[id]; id = old[id].level->parent) needed[id] = true;
  }
  // A parent is older than its child, so its new id is known in time.
  std::vector<StateId> new_ids(old.size());
  for (size_t id = 0; id < old.size(); ++id) {
    const Level& level = *old[id].level;
    if (needed[id]) new_ids[id] = intern({level.parent == kNone ? kNone : new_ids[level.parent], level.cursors});
  }
  for (StateId& id : kept) id = new_ids[id];
  new_cursors_ = 0;
}

void ByteMachine::spend(size_t steps) {
  constexpr size_t kStepsBetweenChecks = 4096;
  const size_t before = std::exchange(steps_, steps_ + steps);
  if (before / kStepsBetweenChecks == steps_ / kStepsBetweenChecks) return;
  if (steps_ > kMaxTokenSteps) {
    fail("the schema is too complex: its alternatives take over {} steps to check for one token", kMaxTokenSteps);
  }
  Interruption::check();
}

ByteMachine::StateId ByteMachine::intern(const Level& level) {
  const auto [entry, is_new] = ids_.try_emplace(level, states_.size());
  if (!is_new) return entry->second;
  // Only a search for a new item of a set goes on when the cache is full.
  if (states_.size() == std::numeric_limits<StateId>::max())
    fail("the schema is too complex: a set has too many items to check");
  State state = {&entry->first, depth_under(level.parent)};
  const NodeReader reader(grammar_, state.depth);
  for (const Cursor& cursor : level.cursors) {
    reader.for_each_child(cursor, [&](ValueId child, const Cursor&) {
      spend(grammar_.options(child).size());
      for (const NodeId node : grammar_.options(child)) {
        if (reader.has_room(grammar_.node_height(node))) state.children.push_back({node});
      }
    });
  }
  sort_unique(state.children);
  if (grammar_.has_open_sets()) state.set_role = find_set_role(level);
  state.children.shrink_to_fit();
  new_cursors_ += level.cursors.size() + state.children.size();
  states_.push_back(std::move(state));
  transitions_.emplace_back().fill(kUnknown);
  return entry->second;
}

ByteMachine::SetRole ByteMachine::find_set_role(const Level& level) const {
  const auto open_set_of = [&](const Cursor& cursor) {
    const auto* array = std::get_if<ArrayNode>(&grammar_.node(cursor.node));
    return array != nullptr && array->is_open_set ? array : nullptr;
  };
  for (const Cursor& cursor : level.cursors) {
    if (cursor.phase == Cursor::Phase::kOpened && open_set_of(cursor) != nullptr) return SetRole::kOpened;
  }
  if (level.parent == kNone) return SetRole::kNone;
  const auto is_read = [&](NodeId node) { return std::ranges::binary_search(level.cursors, node, {}, &Cursor::node); };
  for (const Cursor& outer : states_[level.parent].level->cursors) {
    const ArrayNode* set = open_set_of(outer);
    if (set != nullptr && std::ranges::any_of(grammar_.options(set->other_items), is_read)) return SetRole::kItem;
  }
  return SetRole::kNone;
}

// No byte can be read in two of these three ways.
ByteMachine::StateId ByteMachine::learn(StateId state, uint8_t byte) {
  const Level& level = *states_[state].level;
  StateId target = read(level.cursors, level.parent, byte);
  if (target == kRefused) target = read(states_[state].children, state, byte);
  if (target == kRefused && after_end(state) != kRefused) target = next(after_end(state), byte);
  return transitions_[state][byte] = target;
}

ByteMachine::StateId ByteMachine::read(std::span<const Cursor> cursors, StateId parent, uint8_t byte) {
  const NodeReader reader(grammar_, depth_under(parent));
  spend(1 + cursors.size());
  scratch_.parent = parent;
  scratch_.cursors.clear();
  for (const Cursor& cursor : cursors) {
    if (const std::optional<Cursor> moved = reader.read(cursor, byte)) scratch_.cursors.push_back(*moved);
  }
  return scratch_.cursors.empty() ? kRefused : intern(scratch_);
}

// The parent's level if this level's value ends here, with the cursors that wanted one of the completed nodes.
ByteMachine::StateId ByteMachine::after_end(StateId state) {
  if (states_[state].after_end != kUnknown) return states_[state].after_end;
  const Level& level = *states_[state].level;
  const int32_t depth = states_[state].depth;
  std::vector<NodeId> completed;  // sorted, as the cursors are
  for (const Cursor& cursor : level.cursors) {
    if (NodeReader(grammar_, depth).is_complete(cursor)) completed.push_back(cursor.node);
  }
  if (level.parent == kNone || completed.empty()) return states_[state].after_end = kRefused;

  const Level& outer = *states_[level.parent].level;
  Level resumed = {outer.parent};
  const auto is_completed = [&](NodeId node) { return std::ranges::binary_search(completed, node); };
  for (const Cursor& cursor : outer.cursors) {
    NodeReader(grammar_, depth - 1).for_each_child(cursor, [&](ValueId child, const Cursor& after) {
      spend(grammar_.options(child).size());
      if (std::ranges::any_of(grammar_.options(child), is_completed)) resumed.cursors.push_back(after);
    });
  }
  sort_unique(resumed.cursors);
  const StateId id = intern(resumed);
  return states_[state].after_end = id;
}

}  // namespace nybble
