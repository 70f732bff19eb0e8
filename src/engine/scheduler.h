#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "engine/kv_pages.h"
#include "engine/request.h"
#include "ops/step.h"

namespace nybble {

struct Sequence {
  uint64_t id = 0;
  Request request;
  uint64_t seed = 0;
  int max_length = 0;
  std::vector<int32_t> tokens;      // the prompt and what has come back since
  std::map<int32_t, int32_t> seen;  // how often each of them was generated; kept only for penalties
  int computed = 0;                 // tokens that planned steps have written to the cache
  int scored = 0;
  int awaited = 0;      // sampled tokens that are still on the device
  int last_output = 0;  // the output of the latest step that holds one
  PageTables pages;
  bool finished = false;

  int length() const { return static_cast<int>(tokens.size()) + awaited; }
};

// A step, and whom each of its outputs is for.
struct PlannedStep {
  Step step;
  std::vector<std::shared_ptr<Sequence>> owners;
};

// First come, first served, with prompts cut into chunks to fill each step. When pages run out, the youngest sequence
// gives up its own and is computed again later.
class Scheduler {
 public:
  Scheduler(const StepLimits& limits, const std::vector<KvKind>& kinds) : limits_(limits), pages_(kinds) {}

  void add(std::shared_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }
  // Marks a sequence as finished and frees its pages. Unknown ids are ignored.
  void remove(uint64_t id);

  bool empty() const { return running_.empty() && waiting_.empty(); }
  int pages_in_use() const { return pages_.pages_in_use(); }

  // Whether a step can be planned while one is unfinished. Penalties need every token on the host, and scoring needs
  // the logits to stay in place.
  bool can_plan_ahead() const;

  // Refills `planned`. It has no rows if nothing can run yet.
  void plan(PlannedStep& planned);

 private:
  int rows_for(const Sequence& sequence, const Step& step) const;
  void preempt_youngest();
  void append(const std::shared_ptr<Sequence>& sequence, int rows, PlannedStep& planned);

  StepLimits limits_;
  KvPages pages_;
  std::deque<std::shared_ptr<Sequence>> running_;
  std::deque<std::shared_ptr<Sequence>> waiting_;
};

}  // namespace nybble
