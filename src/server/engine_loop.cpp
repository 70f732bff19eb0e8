#include "server/engine_loop.h"

#include <utility>

#include "base/log.h"

namespace nybble::server {

EngineLoop::EngineLoop(Engine& engine, std::function<void(std::vector<Output>)> deliver)
    : engine_(engine), deliver_(std::move(deliver)), thread_([this] { run(); }) {}

EngineLoop::~EngineLoop() {
  order([this] { stopping_ = true; });
  thread_.join();
}

void EngineLoop::order(std::function<void()> command) {
  const std::lock_guard lock(mutex_);
  commands_.push_back(std::move(command));
  wake_.notify_one();
}

uint64_t EngineLoop::submit(std::vector<Request> requests) {
  const uint64_t first = std::exchange(next_id_, next_id_ + requests.size());
  const std::lock_guard lock(mutex_);
  unseen_requests_ += static_cast<int>(requests.size());
  commands_.emplace_back([this, first, requests = std::move(requests)]() mutable {
    for (size_t i = 0; i < requests.size(); ++i) engine_.add(first + i, std::move(requests[i]));
  });
  wake_.notify_one();
  return first;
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
  status.stats.waiting += unseen_requests_;
  status.step_seconds = step_clock_ ? step_clock_->seconds() : 0;
  return status;
}

void EngineLoop::run() {
  try {
    while (!stopping_) {
      std::unique_lock lock(mutex_);
      step_clock_.reset();
      wake_.wait(lock, [&] { return engine_.busy() || !commands_.empty(); });
      const std::vector<std::function<void()>> commands = std::exchange(commands_, {});
      const int taken = unseen_requests_;
      step_clock_.emplace();
      lock.unlock();

      for (const auto& command : commands) command();
      std::vector<Output> outputs = stopping_ ? std::vector<Output>{} : engine_.step();
      lock.lock();
      status_.stats = engine_.stats();
      unseen_requests_ -= taken;
      lock.unlock();
      if (!outputs.empty()) deliver_(std::move(outputs));
    }
  } catch (const std::exception& error) {
    log_line("error", fmt::format("the engine has stopped: {}", error.what()));
    const std::lock_guard lock(mutex_);
    status_.failure = error.what();
    step_clock_.reset();
  }
}

}  // namespace nybble::server
