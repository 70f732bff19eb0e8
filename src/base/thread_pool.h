#pragma once

// A fork-join pool for compute. The CPU's kernels split each op over it, and loading and `quantize` their rows. Work
// that may be slow and must be cancellable belongs in work_pool.h.

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/function_ref.h"

namespace nybble {

// Persistent workers that spin briefly between jobs and then sleep. A job ends when its tasks are done, not when
// every worker has shown up, so a worker that has lost its core holds nobody back.
class ThreadPool {
 public:
  using Task = FunctionRef<void(int task, int worker)>;

  // The calling thread counts as one of `threads`, and is worker 0.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Runs tasks 0 .. count - 1, handed out in order, and rethrows the first exception. One job at a time.
  void run(int count, Task task);

 private:
  void stop();
  void work(int worker);
  void drain(int worker);

  std::vector<std::thread> workers_;
  const Task* task_ = nullptr;
  int count_ = 0;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<int> generation_ = 0;
};

}  // namespace nybble
