#include "server/replicas/balancer.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

namespace nybble::server {
namespace {

// Some millions of tokens, which is what a large cache holds. A key that outlives its pages costs only the hit.
constexpr size_t kRememberedKeys = 1 << 17;
// About 2,000 tokens. Computing them once more costs less than leaving a replica idle.
constexpr size_t kCheapBytes = 8 << 10;

// A few more sequences hardly slow a step, while a miss computes a whole history again.
bool is_overloaded(int load, int least_load) { return load >= least_load + least_load / 2 + 4; }

}  // namespace

void RecentKeys::add(uint64_t key) {
  if (young_.size() >= capacity_) old_ = std::exchange(young_, {});
  young_.insert(key);
}

Balancer::Balancer(int replicas, size_t stored_responses)
    : replicas_(replicas, {RecentKeys(kRememberedKeys), RecentKeys(stored_responses)}) {}

std::optional<int> Balancer::choose(std::span<const PromptKey> keys, FunctionRef<bool(int)> is_ready) const {
  int least_load = std::numeric_limits<int>::max();
  for (int index = 0; index < std::ssize(replicas_); ++index) {
    if (is_ready(index)) least_load = std::min(least_load, replicas_[index].load);
  }
  std::optional<int> best;
  std::tuple<int64_t, int, uint64_t> best_cost;
  for (int index = 0; index < std::ssize(replicas_); ++index) {
    const Replica& replica = replicas_[index];
    if (!is_ready(index) || is_overloaded(replica.load, least_load)) continue;
    const auto known = std::find_if(keys.rbegin(), keys.rend(),
                                    [&](const PromptKey& key) { return replica.prompts.contains(key.hash); });
    const PromptKey match = known == keys.rend() ? PromptKey() : *known;
    // A prefix that an open request has too is no chat's own history, but something like a system prompt. Every replica
    // should come to have that, or the first to see it would get all the work.
    const bool is_worth_copying = match.bytes <= kCheapBytes && replica.open_keys.contains(match.hash);
    if (is_worth_copying && replica.load > least_load) continue;
    const std::tuple cost(-static_cast<int64_t>(match.bytes), replica.load, replica.last_turn);
    if (best && cost >= best_cost) continue;
    best = index;
    best_cost = cost;
  }
  return best;
}

void Balancer::begin(int index, std::span<const PromptKey> keys) {
  Replica& replica = replicas_[index];
  // What may run out of memory comes before any count.
  for (const PromptKey& key : keys) {
    replica.prompts.add(key.hash);
    replica.open_keys.try_emplace(key.hash);
  }
  for (const PromptKey& key : keys) ++replica.open_keys[key.hash];
  ++replica.load;
  replica.last_turn = ++turns_;
}

void Balancer::end(int index, std::span<const PromptKey> keys) {
  Replica& replica = replicas_[index];
  for (const PromptKey& key : keys) {
    if (--replica.open_keys[key.hash] == 0) replica.open_keys.erase(key.hash);
  }
  --replica.load;
}

void Balancer::note_response(int index, std::string_view id) {
  replicas_[index].responses.add(std::hash<std::string_view>()(id));
}

std::optional<int> Balancer::owner_of_response(std::string_view id) const {
  for (int index = 0; index < std::ssize(replicas_); ++index) {
    if (replicas_[index].responses.contains(std::hash<std::string_view>()(id))) return index;
  }
  return std::nullopt;
}

}  // namespace nybble::server
