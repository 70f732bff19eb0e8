#include "base/work_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <latch>
#include <semaphore>

#include "base/interruption.h"

namespace nybble {
namespace {

[[noreturn]] void work_until_cancelled() {
  for (;;) Interruption::check();
}

TEST(WorkPool, ShortWorkPassesEndlessWork) {
  std::latch started(6);
  std::promise<void> done;
  WorkPool pool(1, 1, 100);
  for (int i = 0; i < 6; ++i) {
    pool.post([&] {
      started.count_down();
      work_until_cancelled();
    });
  }
  started.wait();
  pool.post([&] { done.set_value(); });
  EXPECT_EQ(done.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
}

TEST(WorkPool, StoppingCancelsWhatRunsAndDropsWhatTheBoundHeldBack) {
  std::atomic<int> cancelled = 0;
  std::counting_semaphore<> started(0);
  WorkPool pool(1, 1, 2);
  for (int i = 0; i < 8; ++i) {
    pool.post([&] {
      started.release();
      try {
        work_until_cancelled();
      } catch (const Cancelled&) {
        ++cancelled;
      }
    });
  }
  for (int i = 0; i < 3; ++i) started.acquire();
  EXPECT_FALSE(started.try_acquire_for(std::chrono::milliseconds(50)));
  pool.stop();
  EXPECT_EQ(cancelled, 3);
}

}  // namespace
}  // namespace nybble
