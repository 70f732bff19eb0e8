#pragma once

// The engine's thread, for the Dispatcher. Commands reach it through a queue, and after a step that throws it drops all
// requests and starts afresh.

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "base/stopwatch.h"
#include "engine/engine.h"

namespace nybble {

// Steps an engine on a thread of its own. No call waits for a step.
class EngineLoop {
 public:
  struct Status {
    SchedulerStats stats;
    double step_seconds = 0;     // that the running step has taken so far
    bool has_stopped = false;    // for good
    uint64_t dropped_below = 0;  // requests with lower ids are no longer worked on
    std::exception_ptr failure;  // why it stopped, or dropped requests
  };

  // `deliver` gets the outputs of each step, on the loop's thread.
  EngineLoop(Engine& engine, std::function<void(std::vector<Output>)> deliver);
  ~EngineLoop();

  // The requests must be valid. They get consecutive ids, of which the first is returned.
  uint64_t submit(std::vector<Request> requests);
  void cancel(uint64_t id);
  void reset_prefix_cache();

  Status status() const;

 private:
  void run();
  void turn();
  void recover();
  void order(std::function<void()> command);

  Engine& engine_;
  std::function<void(std::vector<Output>)> deliver_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::function<void()>> commands_;
  Status status_;
  uint64_t next_id_ = 0;
  uint64_t counted_ids_ = 0;  // that the stats know of
  std::optional<Stopwatch> step_clock_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace nybble
