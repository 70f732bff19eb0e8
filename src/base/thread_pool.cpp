#include "base/thread_pool.h"

#include <system_error>

#include "base/error.h"
#include "base/stopwatch.h"

namespace nybble {
namespace {

// Long enough to bridge the serial gaps inside a step, short enough to leave an idle machine alone.
constexpr double kSpinSeconds = 500e-6;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void await_change(const std::atomic<int>& value, int old) {
  for (const Stopwatch clock; clock.seconds() < kSpinSeconds; std::this_thread::yield()) {
    for (int spin = 0; spin < 512; ++spin) {
      if (value.load(std::memory_order_acquire) != old) return;
      relax();
    }
  }
  value.wait(old, std::memory_order_acquire);
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int worker = 1; worker < threads; ++worker) workers_.emplace_back([this, worker] { work(worker); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", threads, error.what());
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int count, Task task) {
  if (count <= 1 || workers_.empty()) {
    for (int i = 0; i < count; ++i) task(i, 0);
    return;
  }
  task_ = &task;
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_.store(count, std::memory_order_release);
  ++generation_;
  generation_.notify_all();
  drain(0);
  while (const int left = unfinished_.load(std::memory_order_acquire)) await_change(unfinished_, left);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::work(int worker) {
  for (int seen = 0;;) {
    await_change(generation_, seen);
    seen = generation_.load();
    if (stopping_) return;
    drain(worker);
  }
}

// Counting down lets a late worker claim safely: a positive ticket always belongs to the job that is running.
void ThreadPool::drain(int worker) {
  int finished = 0;
  for (int ticket = 0; (ticket = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++finished) {
    try {
      (*task_)(count_ - ticket, worker);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

}  // namespace nybble
