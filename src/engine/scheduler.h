#pragma once

// Decides which rows of which sequences go into each step, and owns their pages and slots. The engine calls it.

#include <array>
#include <map>
#include <memory>
#include <numeric>
#include <vector>

#include "engine/adapter_slots.h"
#include "engine/encoder_cache.h"
#include "engine/pacing.h"
#include "engine/sequence.h"
#include "engine/waiting_queue.h"

namespace nybble {

// A step, and whom each of its outputs is for.
struct PlannedStep {
  struct Owner {
    std::shared_ptr<Sequence> sequence;
    int position = 0;
    bool scores_prompt = false;
    int draft = -1;  // if its row holds a draft, the place of that among the sequence's
  };

  Step step;
  std::vector<std::shared_ptr<Sequence>> sequences;  // of its spans
  std::vector<Owner> owners;
};

// Since the start.
struct DraftStats {
  int most = 0;         // a check; 0 if nothing is drafted
  uint64_t checks = 0;  // of a sequence's drafts in a step
  uint64_t drafted = 0;
  std::array<uint64_t, kMaxDrafts> accepted_at{};

  uint64_t accepted() const { return std::accumulate(accepted_at.begin(), accepted_at.end(), uint64_t{0}); }
};

struct SchedulerStats {
  int running = 0;
  int waiting = 0;
  double kv_usage = 0;
  // Since the start. The prefix cache counts tokens.
  uint64_t preemptions = 0;
  uint64_t prefix_queries = 0;
  uint64_t prefix_hits = 0;
  uint64_t encoded = 0;  // inputs that went through an encoder
  DraftStats drafts;
};

// Each step first takes a row from every sequence that decodes. Prompts are cut into chunks to fill the rest: at least
// half goes to the oldest, so that a long one finishes, and what remains to those with the fewest rows left, so that a
// short one does not wait for it. When pages run out, the youngest sequence gives up its own and is computed again
// later. Lower ids count as older.
class Scheduler {
 public:
  Scheduler(const StepLimits& limits, const std::vector<KvKind>& kinds, int state_slots, bool prefix_caching,
            const Pacing& pacing, MaskMaker& masks, EncoderCache& encoders);

  // The choices of one client's request, in the order of their ids. Neighbours with the same prompt share its full
  // pages, which the first computes. Together they leave a quarter of the running sequences to other requests.
  void add(const std::vector<std::shared_ptr<Sequence>>& choices);
  // Marks a sequence as finished and frees its pages. Unknown ids are ignored.
  void remove(uint64_t id);
  // Takes pages out of the prefix cache.
  void forget(const Sequence& sequence) { forget(sequence.keys); }
  void forget_all() {
    pages_.forget_all();
    states_.forget_all();
  }
  // Drops every sequence and the prefix cache.
  void clear();

  bool empty() const { return groups_.empty(); }
  int pages_in_use() const { return pages_.pages_in_use() + states_.in_use(); }
  SchedulerStats stats() const;

  // Whether a step can be planned while one is unfinished.
  bool can_plan_ahead() const;

  // Refills `planned`. It has no rows if nothing can run yet.
  void plan(PlannedStep& planned);
  // What the step that was just planned needs on the device.
  std::vector<AdapterSlots::Load> take_adapter_loads() { return adapters_.take_loads(); }
  // KvPages::extend(), which never preempts. Pages that go unused are given back when the sequence next runs.
  bool extend_for_drafts(Sequence& sequence, int first, int length) {
    return pages_.extend(sequence.pages, first, length);
  }

 private:
  using Sequences = std::vector<std::shared_ptr<Sequence>>;

  // The choices of one request.
  struct Group {
    std::map<uint64_t, std::shared_ptr<Sequence>> held;  // not yet in the queue
    int active = 0;                                      // in the queue, or running
    std::optional<uint64_t> prefilling;                  // the choice whose prompt the next held ones wait for
    std::vector<PageKey> private_keys;                   // of pages that only its own choices may share
  };
  using Groups = std::map<uint64_t, Group>;  // by their first id

  // The counts up to which one sequence may fill a step.
  struct Room {
    int rows = 0;
    int outputs = 0;
  };

  Groups::iterator group_of(uint64_t id) { return std::prev(groups_.upper_bound(id)); }
  void queue_held(Group& group);
  void queue(const std::shared_ptr<Sequence>& sequence);
  std::span<const PageKey> cached_keys(Sequence& sequence) const;
  void forget(std::span<const PageKey> keys);

  void plan_decodes(PlannedStep& planned);
  int rows_of_step(const Step& decodes);
  void plan_prompts(PlannedStep& planned);
  Room room_of_oldest(Room all, int own_rows, bool takes_slot, const Step& step) const;
  int free_slots() const { return limits_.sequences - static_cast<int>(running_.size()); }
  bool can_admit() const { return !short_of_room_ && !waiting_.empty() && free_slots() > 0; }
  void admit(uint64_t id, Room room, PlannedStep& planned);
  bool advance(const std::shared_ptr<Sequence>& sequence, Room room, Room for_drafts, PlannedStep& planned);
  void preempt(const std::shared_ptr<Sequence>& sequence);

  bool is_ready(Sequence& sequence) { return masks_.await(sequence) && encoders_.await(sequence, limits_.rows); }
  int rows_for(Sequence& sequence, Room room, const Step& step) const;
  bool try_append(const std::shared_ptr<Sequence>& sequence, int rows, Room for_drafts, PlannedStep& planned);
  int append_drafts(const std::shared_ptr<Sequence>& sequence, int first_position, Room room, PlannedStep& planned);
  void release(Sequence& sequence);
  void publish(Sequence& sequence);

  StepLimits limits_;
  KvPages pages_;
  StateSlots states_;
  AdapterSlots adapters_;
  bool prefix_caching_;
  Pacing pacing_;
  PageKey cache_secret_;
  MaskMaker& masks_;
  EncoderCache& encoders_;
  Groups groups_;
  Sequences running_;  // by id
  WaitingQueue waiting_;
  int held_ = 0;
  bool has_pile_ = false;
  SchedulerStats totals_;

  // Of the step that is being planned.
  uint64_t step_number_ = 0;
  Sequences decodes_;
  Sequences prompts_;
  bool short_of_room_ = false;  // no sequence is admitted then, so that older ones get what comes free
};

}  // namespace nybble
