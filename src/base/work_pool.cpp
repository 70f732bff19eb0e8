#include "base/work_pool.h"

#include <algorithm>
#include <utility>

#include "base/interruption.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/stopwatch.h"

namespace nybble {

// The slot that one piece of work holds. It is made and destroyed under the pool's lock.
class WorkPool::Piece {
 public:
  explicit Piece(WorkPool& pool) : pool_(pool) { ++pool_.quick_pieces_; }
  Piece(const Piece&) = delete;
  Piece& operator=(const Piece&) = delete;
  ~Piece() {
    give_up_slot();
    if (is_long_) --pool_.long_pieces_;
  }

  void take_turns() {
    constexpr double kTurnSeconds = 0.005;
    if (turn_.seconds() < kTurnSeconds) return;
    seconds_ += std::exchange(turn_, {}).seconds();
    std::unique_lock lock(pool_.mutex_);
    if (pool_.stopping_) throw Cancelled();
    if (!is_long_ && pool_.long_pieces_ >= pool_.max_long_pieces_) return;
    give_up_slot();
    if (!std::exchange(is_long_, true)) {
      ++pool_.long_pieces_;
      if (!pool_.queue_.empty()) pool_.wake_a_thread();
    }
    const auto place = pool_.parked_.insert(seconds_);
    pool_.slow_slot_freed_.wait(lock, [&] {
      return pool_.stopping_ || (place == pool_.parked_.begin() && pool_.slow_pieces_ < pool_.slow_slots_);
    });
    pool_.parked_.erase(place);
    ++pool_.slow_pieces_;
    has_slot_ = true;
    if (pool_.slow_pieces_ < pool_.slow_slots_) pool_.slow_slot_freed_.notify_all();
    turn_ = {};
  }

 private:
  void give_up_slot() {
    if (!std::exchange(has_slot_, false)) return;
    --(is_long_ ? pool_.slow_pieces_ : pool_.quick_pieces_);
    if (is_long_) pool_.slow_slot_freed_.notify_all();
  }

  WorkPool& pool_;
  Stopwatch turn_;
  double seconds_ = 0;
  bool is_long_ = false;
  bool has_slot_ = true;
};

WorkPool::WorkPool(int max_long_pieces)
    : WorkPool(std::clamp(usable_cores() / 4, 2, 8), std::clamp(usable_cores() / 4, 1, 8), max_long_pieces) {}

void WorkPool::post(std::function<void()> work) {
  const std::lock_guard lock(mutex_);
  if (stopping_) return;
  wake_a_thread();
  queue_.push_back(std::move(work));
}

// A long piece keeps its thread, so each leaves the quick slots one short.
void WorkPool::wake_a_thread() {
  if (std::ssize(threads_) < quick_slots_ + long_pieces_) threads_.emplace_back([this] { serve(); });
  work_posted_.notify_one();
}

void WorkPool::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    work_posted_.wait(lock, [&] { return stopping_ || (!queue_.empty() && quick_pieces_ < quick_slots_); });
    if (stopping_) return;
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    Piece piece(*this);
    lock.unlock();
    try {
      const auto take_turns = [&] { piece.take_turns(); };
      const Interruption turns(take_turns);
      work();
    } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch): nobody waits for it.
    } catch (const std::exception&) {
      log_failure("a request failed", std::current_exception());
    }
    work = nullptr;  // what it holds may be slow to free
    lock.lock();
  }
}

void WorkPool::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  work_posted_.notify_all();
  slow_slot_freed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
  queue_.clear();
}

}  // namespace nybble
