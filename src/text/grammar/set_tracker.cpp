#include "text/grammar/set_tracker.h"

#include <algorithm>

namespace nybble {
namespace {

// Further on, a way is assumed, so that the search needs little stack.
constexpr int kMaxSearchedBytes = 256;

// Whether an item can go on from this state to be none of those whose `rests` are given.
bool leads_to_new_item(ByteMachine& machine, ByteMachine::StateId state, std::span<const std::string_view> rests,
                       int depth = 0) {
  if (rests.empty() || depth == kMaxSearchedBytes) return true;
  const bool may_end = machine.set_role(state) == ByteMachine::SetRole::kItem && machine.may_end(state);
  if (may_end && std::ranges::none_of(rests, &std::string_view::empty)) return true;
  for (int byte = 0; byte < 256; ++byte) {
    const ByteMachine::StateId next = machine.next(state, byte);
    if (next == ByteMachine::kRefused || machine.set_role(next) != ByteMachine::SetRole::kItem) continue;
    std::vector<std::string_view> shorter;
    for (const std::string_view rest : rests) {
      if (rest.starts_with(static_cast<char>(byte))) shorter.push_back(rest.substr(1));
    }
    if (leads_to_new_item(machine, next, shorter, depth + 1)) return true;
  }
  return false;
}

}  // namespace

bool SetTracker::follow(Place& place, ByteMachine& machine, ByteMachine::StateId from, uint8_t byte,
                        ByteMachine::StateId to) {
  using enum ByteMachine::SetRole;
  const bool is_in_item = machine.set_role(to) == kItem;
  if (is_in_item || machine.set_role(from) == kItem) {
    items_.resize(std::max(items_.size(), place.end + 1));
    items_[place.end].resize(place.size);
    if (is_in_item) items_[place.end].push_back(static_cast<char>(byte));
    place.size = items_[place.end].size();
    const std::vector<std::string_view> others = rests(place);
    place.is_fresh = others.empty();
    if (is_in_item) return leads_to_new_item(machine, to, others);
    if (std::ranges::any_of(others, &std::string_view::empty)) return false;
    place = {place.first, place.end + 1};
    // In every syntax, a comma comes straight after the item.
    if (byte == ',') return leads_to_new_item(machine, to, rests(place));
  }
  if (machine.set_role(to) == kOpened) place.first = place.end;
  return true;
}

std::vector<std::string_view> SetTracker::rests(const Place& place) const {
  std::vector<std::string_view> found;
  if (place.is_fresh) return found;
  const std::string_view start = place.size == 0 ? "" : std::string_view(items_[place.end]).substr(0, place.size);
  for (const std::string_view item : std::span(items_).subspan(place.first, place.end - place.first)) {
    if (item.starts_with(start)) found.push_back(item.substr(start.size()));
  }
  return found;
}

}  // namespace nybble
