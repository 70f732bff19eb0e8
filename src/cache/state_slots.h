#pragma once

// The slots that hold the state of recurrent layers, for the scheduler. One slot number stands for a slot of each
// layer.
//
// A state cannot be cut back to an earlier token as KV can, so it is saved wherever a sequence may go on from: after
// its last row, after each draft, and in snapshots for the prefix cache. A step names the slot that each sequence loads
// and those that its rows store into, so no state is ever copied.

#include <optional>
#include <span>
#include <vector>

#include "cache/page_pool.h"
#include "ops/step.h"

namespace nybble {

// Snapshots are taken at its multiples, and at the last border of pages inside a prompt.
inline constexpr int kSnapshotTokens = 256;
// With which any sequence can run: one for a snapshot to start from, and its own.
inline constexpr int kMinStateSlots = 2;

// The slots that one sequence holds.
struct SequenceState {
  struct Saved {
    int position = 0;  // the state is that after so many tokens
    int32_t slot = 0;
    bool is_shared = false;  // through the prefix cache, so it must not be written
  };

  std::vector<Saved> saved;
  std::optional<PageKey> passing_snapshot;  // the last that it published, if its next one makes that less useful
};

// What decides where a sequence has snapshots.
struct SnapshotKeys {
  std::span<const PageKey> keys;  // of the pages whose tokens are known
  int shareable_pages = 0;
  int prompt_length = 0;
};

class StateSlots {
 public:
  // None for a model without recurrent layers, and then every call does nothing.
  explicit StateSlots(int slots) : pool_(slots) {}

  bool exist() const { return pool_.size() > 0; }
  int in_use() const { return pool_.in_use(); }

  // The most of the keys' pages that end at a snapshot.
  int count_cached(std::span<const PageKey> keys) const;
  // Starts an empty state from the snapshot at the end of these pages, which must be there unless there are none.
  void attach(SequenceState& state, std::span<const PageKey> keys);

  // Adds a sequence's slots to the step, for its rows at these positions. It first publishes or frees what earlier
  // steps saved. If no slot is left for it, it adds nothing and returns false.
  bool extend(SequenceState& state, Range positions, const SnapshotKeys& snapshots, Step& step);
  // The same for one more row, which holds a draft.
  bool extend_for_draft(SequenceState& state, int position, Step& step);
  // Gives up all its slots. Snapshots within the first `computed` tokens stay in the cache.
  void release(SequenceState& state, int computed, const SnapshotKeys& snapshots);

  void forget(std::span<const PageKey> keys);
  void forget_all() { pool_.forget_all(); }
  void clear() { pool_.clear(); }

 private:
  bool has_slot() const { return pool_.in_use() < pool_.size(); }
  int32_t save(SequenceState& state, int position);
  void publish(SequenceState& state, SequenceState::Saved& saved, const SnapshotKeys& snapshots);

  PagePool pool_;
};

}  // namespace nybble
