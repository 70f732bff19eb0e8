#include "text/grammar/value_matcher.h"

#include <algorithm>
#include <array>

#include "text/grammar/rule_machine.h"

namespace nybble {
namespace {

// A mask is tens of kilobytes, and every running reply has its own. So only the costly ones are kept.
constexpr size_t kMaxKeptMasks = 32;
constexpr size_t kVisitsWorthKeeping = 1024;

}  // namespace

template <typename Machine>
void Matcher<Machine>::start(NodeId root) {
  machine_.begin_token();
  make_room({});
  state_ = machine_.start(root);
  in_sets_ = {.first = in_sets_.end, .end = in_sets_.end};
}

template <typename Machine>
void Matcher<Machine>::fill_mask(std::span<uint32_t> mask, std::span<const int32_t> closers) {
  machine_.begin_token();
  if (state_ == Machine::kRefused) {
    std::ranges::fill(mask, 0);
  } else {
    find_text_tokens(mask);
    if (has_sets_) forbid_repeats(mask);
    for (const int32_t token : markup_) {
      if (takes(token)) allow_token(mask, token);
    }
  }
  for (const int32_t token : end_tokens_) forbid_token(mask, token);
  // The vocabulary may lack a byte that the value needs, or have it only as an end token. Then the value is cut short.
  const bool stuck = std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
  if (!stuck && !machine_.is_complete(state_)) return;
  if (has_sets_ && !is_over()) fail("the answer cannot be finished without repeating an item under uniqueItems");
  for (const int32_t token : closers) allow_token(mask, token);
}

template <typename Machine>
bool Matcher<Machine>::takes(int32_t token) {
  std::array<StateId, 2> ends = {state_, state_};
  SetTracker::Place place = in_sets_;
  for (const char byte : index_.tokenizer().token_bytes(token)) {
    if (ends[1] == Machine::kRefused) break;
    make_room(ends);
    ends[1] = step(ends[1], byte, place);
  }
  state_ = ends[0];
  return ends[1] != Machine::kRefused;
}

template <typename Machine>
void Matcher<Machine>::accept(std::string_view bytes) {
  machine_.begin_token();
  for (const char byte : bytes) {
    if (state_ == Machine::kRefused) return;
    make_room({&state_, 1});
    state_ = step(state_, byte, in_sets_);
  }
}

template <typename Machine>
typename Machine::StateId Matcher<Machine>::step(StateId state, uint8_t byte, SetTracker::Place& place) {
  const StateId next = machine_.next(state, byte);
  if constexpr (kTracksSets) {
    if (has_sets_ && next != Machine::kRefused && !sets_.follow(place, machine_, state, byte, next))
      return Machine::kRefused;
  }
  return next;
}

// Any other token leaves its item open, and unlike every earlier one.
template <typename Machine>
void Matcher<Machine>::forbid_repeats(std::span<uint32_t> mask) {
  std::vector<int32_t> doubtful;
  for (const std::string_view rest : sets_.rests(in_sets_))
    index_.for_each_token_starting(rest, [&](int32_t token) { doubtful.push_back(token); });
  std::ranges::sort(doubtful);
  doubtful.erase(std::unique(doubtful.begin(), doubtful.end()), doubtful.end());
  for (const std::span<const int32_t> tokens : {index_.item_enders(), std::span<const int32_t>(doubtful)}) {
    for (const int32_t token : tokens) {
      if (allows_token(mask, token) && !takes(token)) forbid_token(mask, token);
    }
  }
}

template <typename Machine>
void Matcher<Machine>::find_text_tokens(std::span<uint32_t> mask) {
  if (const auto kept = masks_.find(state_); kept != masks_.end() && kept->second.size() == mask.size()) {
    std::ranges::copy(kept->second, mask.begin());
    return;
  }
  const std::optional<int32_t> free = machine_.free_characters(state_, TokenIndex::kMaxPlainLength);
  index_.fill_with_plain_tokens(mask, free.value_or(0));
  if (walk(free ? index_.tokens_not_plain() : index_.all_tokens(), mask) < kVisitsWorthKeeping) return;
  if (masks_.size() == kMaxKeptMasks) masks_.clear();
  masks_[state_].assign(mask.begin(), mask.end());
}

// Allows the tokens that the machine takes, and returns the number of nodes visited.
template <typename Machine>
size_t Matcher<Machine>::walk(const TokenIndex::Trie& trie, std::span<uint32_t> mask) {
  std::array<StateId, TokenIndex::kMaxTokenBytes + 1> path = {state_};
  size_t visits = 0;
  for (size_t i = 0; i < trie.size(); ++visits) {
    const TokenIndex::TrieNode& node = trie[i];
    make_room(std::span(path).first(node.position + 1));
    const StateId next = machine_.next(path[node.position], node.byte);
    if (next == Machine::kRefused) {
      i = node.end;
      continue;
    }
    if (node.token >= 0) allow_token(mask, node.token);
    path[node.position + 1] = next;
    ++i;
  }
  state_ = path[0];
  return visits;
}

template <typename Machine>
void Matcher<Machine>::make_room(std::span<StateId> kept) {
  if (!machine_.is_full()) return;
  std::vector<StateId> all(kept.begin(), kept.end());
  if (marked_ != Machine::kRefused) all.push_back(marked_);
  machine_.forget_all_but(all);
  std::copy_n(all.begin(), kept.size(), kept.begin());
  if (marked_ != Machine::kRefused) marked_ = all.back();
  masks_.clear();
}

template class Matcher<ByteMachine>;
template class Matcher<RuleMachine>;

}  // namespace nybble
