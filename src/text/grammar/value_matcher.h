#pragma once

// Computes the token mask for one reply's place in a Grammar or a RuleNetwork, and caches masks by state. Each
// constraint that has a grammar holds one.

#include <cstdint>
#include <map>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "text/grammar/byte_machine.h"
#include "text/grammar/set_tracker.h"
#include "text/grammar/token_index.h"

namespace nybble {

// Follows a grammar's output token by token. Its arguments must outlive it.
template <typename Machine>
class Matcher {
 public:
  // No token of `end_tokens` is part of a value, since it would end the reply. Nor is any special token but those of
  // `markup`, which count as their text.
  Matcher(const typename Machine::Source& grammar, const TokenIndex& index, std::span<const int32_t> end_tokens,
          std::span<const int32_t> markup = {})
      : index_(index), end_tokens_(end_tokens), markup_(markup), machine_(grammar) {
    if constexpr (kTracksSets) has_sets_ = grammar.has_open_sets();
  }

  void start(NodeId root);
  // Allows the tokens that go on with the value, and `closers` if it is complete.
  void fill_mask(std::span<uint32_t> mask, std::span<const int32_t> closers);
  void accept(int32_t token) { accept(index_.tokenizer().token_bytes(token)); }
  void accept(std::string_view bytes);
  // Whether the value may go on with this token.
  bool takes(int32_t token);
  // Whether it has been given bytes that it refuses.
  bool has_refused() const { return state_ == Machine::kRefused; }
  bool is_over() { return has_refused() || machine_.is_complete(state_); }
  void mark() {
    marked_ = state_;
    marked_in_sets_ = in_sets_;
  }
  void rewind() {
    state_ = std::exchange(marked_, Machine::kRefused);
    in_sets_ = marked_in_sets_;
  }

 private:
  using StateId = typename Machine::StateId;
  static constexpr bool kTracksSets = std::is_same_v<Machine, ByteMachine>;

  StateId step(StateId state, uint8_t byte, SetTracker::Place& place);
  void forbid_repeats(std::span<uint32_t> mask);
  void find_text_tokens(std::span<uint32_t> mask);
  size_t walk(const TokenIndex::Trie& trie, std::span<uint32_t> mask);
  void make_room(std::span<StateId> kept);

  const TokenIndex& index_;
  std::span<const int32_t> end_tokens_;
  std::span<const int32_t> markup_;
  bool has_sets_ = false;
  Machine machine_;
  SetTracker sets_;
  SetTracker::Place in_sets_;
  SetTracker::Place marked_in_sets_;
  StateId state_ = Machine::kRefused;
  StateId marked_ = Machine::kRefused;
  std::map<StateId, std::vector<uint32_t>> masks_;
};

using ValueMatcher = Matcher<ByteMachine>;

}  // namespace nybble
