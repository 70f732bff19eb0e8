#pragma once

// The matcher for a RuleNetwork, with the interface of a ByteMachine, so that the same Matcher computes its masks.

#include <array>
#include <compare>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "text/grammar/byte_machine.h"
#include "text/grammar/rules.h"

namespace nybble {

// An Earley parser, so any grammar works: left-recursive, ambiguous or with empty rules.
//
// An item names where its rule began not by a position but by what was waiting there. Equal situations are therefore
// equal states wherever they occur, and the parser becomes a DFA that is built as far as it is used.
class RuleMachine {
 public:
  using Source = RuleNetwork;
  using StateId = int16_t;
  static constexpr StateId kRefused = -1;

  explicit RuleMachine(const RuleNetwork& network) : network_(network), json_(network.json) {}

  StateId start(RuleId root) { return close({{root, kOutside}}); }
  StateId next(StateId state, uint8_t byte) {
    const StateId known = transitions_[state][byte];
    return known != kUnknown ? known : learn(state, byte);
  }
  bool is_complete(StateId state) const { return states_[state]->is_complete; }
  std::optional<int32_t> free_characters(StateId state, int32_t enough) const;

  void begin_token();
  bool is_full() const { return states_.size() >= kMaxStates || new_items_ >= kMaxNewItems || json_.is_full(); }
  void forget_all_but(std::span<StateId> kept);

 private:
  static constexpr StateId kUnknown = -2;
  static constexpr int32_t kOutside = -1;  // the origin of the root
  static constexpr int32_t kHere = -2;     // the origin of a rule that begins at this byte
  static constexpr size_t kMaxStates = 2048;
  static constexpr size_t kMaxNewItems = 1 << 17;
  static constexpr size_t kMaxKeptItems = 1 << 20;
  static constexpr size_t kMaxOpenValues = 256;
  static constexpr size_t kMaxTokenSteps = 8'000'000;

  struct Item {
    int32_t node;
    int32_t origin;   // an index into `origins_`
    RuleId rule = 0;  // that was called there
    ByteMachine::StateId in_json = ByteMachine::kRefused;

    auto operator<=>(const Item&) const = default;
  };
  // The rules that were called at one byte, each with an item that goes on when it ends. In order.
  using Origin = std::vector<std::pair<RuleId, Item>>;
  struct State {
    std::vector<Item> readers;  // in order
    bool is_complete = false;

    auto operator<=>(const State&) const = default;
  };

  void spend(size_t steps);
  StateId learn(StateId state, uint8_t byte);
  StateId close(std::vector<Item> pending);
  void resume_callers(const Item& ended, std::vector<Item>& pending) const;
  int32_t intern(Origin origin);
  StateId intern(State state);

  const RuleNetwork& network_;
  ByteMachine json_;
  std::map<Origin, int32_t> origin_ids_;
  std::vector<const Origin*> origins_;
  std::map<State, StateId> state_ids_;
  std::vector<const State*> states_;
  std::vector<std::array<StateId, 256>> transitions_;
  size_t new_items_ = 0;
  size_t steps_ = 0;
};

}  // namespace nybble
