#include "cache/state_slots.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

bool is_snapshot(int position, const SnapshotKeys& snapshots) {
  const int end_of_prompt = (snapshots.prompt_length - 1) / kPageTokens * kPageTokens;
  return position / kPageTokens <= snapshots.shareable_pages &&
         (position % kSnapshotTokens == 0 || position == end_of_prompt);
}

// The next turn of a chat parts from this one near the end of its prompt, or else at the end of its reply.
bool is_far_from_prompts_end(int position, const SnapshotKeys& snapshots) {
  return position < snapshots.prompt_length - kSnapshotTokens - kPageTokens;
}

}  // namespace

int StateSlots::count_cached(std::span<const PageKey> keys) const {
  int count = static_cast<int>(keys.size());
  while (exist() && count > 0 && !pool_.find(keys[count - 1])) --count;
  return count;
}

void StateSlots::attach(SequenceState& state, std::span<const PageKey> keys) {
  if (!exist() || keys.empty()) return;
  const int32_t slot = pool_.find(keys.back()).value();
  state.saved = {{static_cast<int>(keys.size()) * kPageTokens, slot, true}};
  pool_.share(slot);
}

int32_t StateSlots::save(SequenceState& state, int position) {
  SequenceState::Saved& saved = state.saved.emplace_back(SequenceState::Saved{position});
  return saved.slot = pool_.take();
}

// A long prompt or reply passes many snapshots. Each is demoted by the next, so that they do not push out other chats'.
void StateSlots::publish(SequenceState& state, SequenceState::Saved& saved, const SnapshotKeys& snapshots) {
  const size_t pages = saved.position / kPageTokens;
  if (saved.is_shared || !is_snapshot(saved.position, snapshots) || pages > snapshots.keys.size()) return;
  const PageKey& key = snapshots.keys[pages - 1];
  const bool is_new = !pool_.find(key);
  pool_.publish(saved.slot, key);
  saved.is_shared = is_new;
  if (state.passing_snapshot) pool_.demote(*state.passing_snapshot);
  const bool passes = is_far_from_prompts_end(saved.position, snapshots) || saved.position > snapshots.prompt_length;
  state.passing_snapshot = passes && is_new ? std::optional(key) : std::nullopt;
}

bool StateSlots::extend(SequenceState& state, Range positions, const SnapshotKeys& snapshots, Step& step) {
  if (!exist()) return true;
  // Those past the start were saved for drafts that have been rejected.
  std::optional<SequenceState::Saved> start;
  for (SequenceState::Saved& saved : std::exchange(state.saved, {})) {
    if (saved.position == positions.begin) {
      start = saved;
      continue;
    }
    if (saved.position < positions.begin) publish(state, saved, snapshots);
    pool_.release(saved.slot);
  }
  if (start && has_slot()) publish(state, *start, snapshots);
  const bool works_in_place = start && !start->is_shared;
  if (start && !works_in_place) state.saved.push_back(*start);
  if (!works_in_place && !has_slot()) return false;

  const int32_t last = works_in_place ? start->slot : pool_.take();
  step.loaded_slots.push_back(start ? start->slot : -1);
  step.stored_slots.resize(step.stored_slots.size() + positions.size(), -1);
  auto stored = step.stored_slots.rbegin();
  *stored = last;
  state.saved.push_back({positions.end, last});
  // From the end, since later snapshots are worth more.
  for (int position = positions.end - 1; position > positions.begin; --position) {
    const bool saves = is_snapshot(position, snapshots) &&
                       (is_far_from_prompts_end(position, snapshots) ? pool_.has_spare() : has_slot());
    *++stored = saves ? save(state, position) : -1;
  }
  std::ranges::sort(state.saved, {}, &SequenceState::Saved::position);
  return true;
}

bool StateSlots::extend_for_draft(SequenceState& state, int position, Step& step) {
  if (!exist()) return true;
  if (!has_slot()) return false;
  step.stored_slots.push_back(save(state, position + 1));
  return true;
}

void StateSlots::release(SequenceState& state, int computed, const SnapshotKeys& snapshots) {
  for (SequenceState::Saved& saved : std::exchange(state.saved, {})) {
    if (saved.position <= computed) publish(state, saved, snapshots);
    pool_.release(saved.slot);
  }
  state.passing_snapshot.reset();
}

void StateSlots::forget(std::span<const PageKey> keys) {
  for (const PageKey& key : keys) pool_.forget(key);
}

}  // namespace nybble
