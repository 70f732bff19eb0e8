#pragma once

#include <array>
#include <deque>
#include <memory>
#include <numeric>
#include <vector>

#include "engine/sequence.h"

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
  std::array<uint64_t, kMostDrafts> accepted_at{};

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
  DraftStats drafts;
};

// First come, first served, with prompts cut into chunks to fill each step. When pages run out, the youngest sequence
// gives up its own and is computed again later. Drafts only take what the running sequences leave.
class Scheduler {
 public:
  Scheduler(const StepLimits& limits, const std::vector<KvKind>& kinds, bool prefix_caching);

  void add(std::shared_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }
  // Marks a sequence as finished and frees its pages. Unknown ids are ignored.
  void remove(uint64_t id);
  // Takes pages out of the prefix cache.
  void forget(const Sequence& sequence) { pages_.forget(sequence.keys); }
  void forget_all() { pages_.forget_all(); }
  // Drops every sequence and the prefix cache.
  void clear();

  bool empty() const { return running_.empty() && waiting_.empty(); }
  int pages_in_use() const { return pages_.pages_in_use(); }
  SchedulerStats stats() const;

  // Whether a step can be planned while one is unfinished.
  bool can_plan_ahead() const;

  // Refills `planned`. It has no rows if nothing can run yet.
  void plan(PlannedStep& planned);
  // KvPages::extend(), which never preempts. Pages that go unused are given back when the sequence next runs.
  bool extend_for_drafts(Sequence& sequence, int first, int length) {
    return pages_.extend(sequence.pages, first, length);
  }

 private:
  int rows_for(const Sequence& sequence, const Step& step) const;
  bool try_append(const std::shared_ptr<Sequence>& sequence, int rows, int others, PlannedStep& planned);
  int append_drafts(const std::shared_ptr<Sequence>& sequence, int first_position, int others, PlannedStep& planned);
  bool try_admit(const std::shared_ptr<Sequence>& sequence, PlannedStep& planned);
  void release(Sequence& sequence);
  void publish(Sequence& sequence);

  StepLimits limits_;
  KvPages pages_;
  std::optional<PageKey> cache_secret_;  // absent if prefixes are not cached
  std::deque<std::shared_ptr<Sequence>> running_;
  std::deque<std::shared_ptr<Sequence>> waiting_;
  SchedulerStats totals_;
};

}  // namespace nybble
