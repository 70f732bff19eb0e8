#pragma once

// Chooses the replica for a request: the one that has seen the most of its prompt, unless that one is overloaded. The
// front asks it, and tells it what begins and ends. It goes by what was sent where, and never asks a replica's cache.

#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "base/function_ref.h"
#include "server/replicas/prompt_keys.h"

namespace nybble::server {

// A set that keeps at least the `capacity` keys that were added last, and at most twice as many.
class RecentKeys {
 public:
  explicit RecentKeys(size_t capacity) : capacity_(capacity) {}

  bool contains(uint64_t key) const { return young_.contains(key) || old_.contains(key); }
  void add(uint64_t key);
  void clear() { *this = RecentKeys(capacity_); }

 private:
  size_t capacity_;
  std::unordered_set<uint64_t> young_;
  std::unordered_set<uint64_t> old_;
};

class Balancer {
 public:
  // `stored_responses` is the most that one replica can hold.
  Balancer(int replicas, size_t stored_responses);

  // Nothing if no replica is ready.
  std::optional<int> choose(std::span<const PromptKey> keys, FunctionRef<bool(int)> is_ready) const;
  // Every request that begins must end, with the same keys.
  void begin(int index, std::span<const PromptKey> keys);
  void end(int index, std::span<const PromptKey> keys);

  void note_response(int index, std::string_view id);
  std::optional<int> owner_of_response(std::string_view id) const;

  void forget_prompts(int index) { replicas_[index].prompts.clear(); }
  void forget_responses(int index) { replicas_[index].responses.clear(); }

 private:
  struct Replica {
    RecentKeys prompts;
    RecentKeys responses;
    std::unordered_map<uint64_t, int> open_keys;  // how many open requests have each
    int load = 0;                                 // open requests
    uint64_t last_turn = 0;
  };

  std::vector<Replica> replicas_;
  uint64_t turns_ = 0;
};

}  // namespace nybble::server
