#pragma once

// Threads for work whose length nobody knows beforehand: reading a request, or finding a grammar's mask. The server
// and the engine each have a pool. (ThreadPool is for kernels, whose threads all share one job.)
//
// Every piece starts in one of a few quick slots. If it runs long, its next Interruption::check() gives that slot to
// the next piece, and it takes turns with the other long pieces in fewer slow slots, the one that has run least first.
// So long work delays no short work, and takes only a bounded share of the cores from the engine.

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <limits>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

namespace nybble {

// Ends work that nobody waits for any more. It is no Error, so that no parser takes it for bad input.
struct Cancelled : std::exception {
  const char* what() const noexcept override { return "the work was cancelled"; }
};

class WorkPool {
 public:
  // Threads start when work needs them. Past `max_long_pieces`, one that runs long keeps its quick slot, which bounds
  // the threads and the memory of unfinished work.
  WorkPool(int quick_slots, int slow_slots, int max_long_pieces)
      : quick_slots_(quick_slots), slow_slots_(slow_slots), max_long_pieces_(max_long_pieces) {}
  // With slots for a quarter of the machine's cores.
  explicit WorkPool(int max_long_pieces = std::numeric_limits<int>::max());
  ~WorkPool() { stop(); }

  // Safe from any thread. What `work` throws is logged.
  void post(std::function<void()> work);
  // Drops the work that waits, ends the rest with Cancelled at its next check, and joins the threads.
  void stop();

 private:
  class Piece;

  void serve();
  void wake_a_thread();

  int quick_slots_;
  int slow_slots_;
  int max_long_pieces_;

  std::mutex mutex_;
  std::condition_variable work_posted_;
  std::condition_variable slow_slot_freed_;
  std::deque<std::function<void()>> queue_;
  std::multiset<double> parked_;  // seconds that each long piece without a slot has run
  std::vector<std::thread> threads_;
  int quick_pieces_ = 0;
  int slow_pieces_ = 0;  // that hold a slot
  int long_pieces_ = 0;  // with a slot or parked
  bool stopping_ = false;
};

}  // namespace nybble
