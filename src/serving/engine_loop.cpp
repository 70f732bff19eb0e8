#include "serving/engine_loop.h"

#include <utility>

#include "base/log.h"
#include "ops/device_error.h"

namespace nybble {

EngineLoop::EngineLoop(Engine& engine, std::function<void(std::vector<Output>)> deliver)
    : engine_(engine), deliver_(std::move(deliver)), thread_([this] { run(); }) {}

EngineLoop::~EngineLoop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  wake_.notify_one();
  thread_.join();
}

void EngineLoop::order(std::function<void()> command) {
  const std::lock_guard lock(mutex_);
  commands_.push_back(std::move(command));
  wake_.notify_one();
}

uint64_t EngineLoop::submit(std::vector<Request> requests) {
  const size_t count = requests.size();
  const std::lock_guard lock(mutex_);
  commands_.emplace_back(
      [this, first = next_id_, requests = std::move(requests)]() mutable { engine_.add(first, std::move(requests)); });
  wake_.notify_one();
  return std::exchange(next_id_, next_id_ + count);
}

void EngineLoop::cancel(uint64_t id) {
  order([this, id] { engine_.cancel(id); });
}

void EngineLoop::reset_prefix_cache() {
  order([this] { engine_.reset_prefix_cache(); });
}

EngineLoop::Status EngineLoop::status() const {
  const std::lock_guard lock(mutex_);
  Status status = status_;
  status.stats.waiting += static_cast<int>(next_id_ - counted_ids_);
  status.step_seconds = step_clock_ ? step_clock_->seconds() : 0;
  // The engine may be idle, or stuck in a call that waits for that rank.
  if (const std::exception_ptr loss = engine_.lost_rank()) {
    status.has_stopped = true;
    status.failure = loss;
  }
  return status;
}

void EngineLoop::run() {
  for (std::unique_lock lock(mutex_); !status_.has_stopped; lock.lock()) {
    step_clock_.reset();
    wake_.wait(lock, [&] { return stopping_ || engine_.busy() || !commands_.empty(); });
    if (stopping_) return;
    step_clock_.emplace();
    lock.unlock();
    try {
      turn();
    } catch (const std::exception&) {
      recover();
    }
  }
}

void EngineLoop::turn() {
  std::unique_lock lock(mutex_);
  const std::vector<std::function<void()>> commands = std::exchange(commands_, {});
  const uint64_t taken_ids = next_id_;
  lock.unlock();

  for (const auto& command : commands) command();
  std::vector<Output> outputs = engine_.step();
  lock.lock();
  status_.stats = engine_.stats();
  counted_ids_ = taken_ids;
  lock.unlock();
  if (!outputs.empty()) deliver_(std::move(outputs));
}

// Nobody can tell whose outputs went down with the step, so every request so far fails.
void EngineLoop::recover() {
  std::exception_ptr failure = std::current_exception();
  bool is_fatal = true;
  try {
    try {
      throw;
    } catch (const DeviceError&) {
      throw;
    } catch (const std::exception&) {
      engine_.abandon();
      is_fatal = false;
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  log_failure(is_fatal ? "the engine has stopped" : "a step failed", failure);
  const std::lock_guard lock(mutex_);
  commands_.clear();
  counted_ids_ = next_id_;
  status_ = {.stats = engine_.stats(), .has_stopped = is_fatal, .dropped_below = next_id_, .failure = failure};
  step_clock_.reset();
}

}  // namespace nybble
