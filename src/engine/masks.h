#pragma once

// Finds the tokens that grammars allow, on other threads than the engine's. The scheduler leaves a sequence out of
// the steps until its masks are there, so a slow grammar slows only its own request.

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/work_pool.h"
#include "text/token_constraint.h"

namespace nybble {

struct Sequence;

// One sequence's constraint, and its masks for the next step. Until `is_ready`, all but the flags are a worker's.
struct Masks {
  std::shared_ptr<TokenConstraint> constraint;
  int length = 0;                   // of the sequence when they were ordered
  std::vector<int32_t> new_tokens;  // that the constraint has yet to take
  std::vector<int32_t> drafts;      // cut before the first that it does not allow
  // For the next token, and for the one after each draft. An empty one allows every token.
  std::vector<std::vector<uint32_t>> rows;
  std::exception_ptr failure;

  std::atomic<bool> is_ready = false;
  std::atomic<bool> is_cancelled = false;
  bool is_late = false;  // a step has gone without them, and no other will wait
};

// Only the engine's thread may call it.
class MaskMaker {
 public:
  explicit MaskMaker(int mask_words) : mask_words_(mask_words) {}

  // Starts on the masks for the sequence's next step, unless it has no constraint or they are ordered already.
  void order(Sequence& sequence);

  // All calls of await() until the next of this wait no more than `seconds` in all.
  void set_patience(double seconds);
  // Whether the sequence has what masks it needs. If so, it keeps only the drafts that they allow.
  bool await(Sequence& sequence);
  // For an engine with nothing to run. Returns once any masks have been finished since set_patience(), or soon anyway.
  void await_any();

  // The sequences whose constraints await() found to have thrown, and what they threw.
  std::vector<std::pair<uint64_t, std::exception_ptr>> take_failures() { return std::exchange(failures_, {}); }

 private:
  using Clock = std::chrono::steady_clock;

  void compute(Masks& masks) const;

  int mask_words_;
  Clock::duration patience_{};
  std::optional<Clock::time_point> deadline_;
  std::vector<std::pair<uint64_t, std::exception_ptr>> failures_;

  std::mutex mutex_;
  std::condition_variable finished_;
  bool any_finished_ = false;
  WorkPool workers_;
};

}  // namespace nybble
