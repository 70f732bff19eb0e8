#pragma once

// The one way from a front door to the engine, which bounds the queue, routes outputs to their jobs and fails those
// that cannot finish. The server and HostedEngine each own one.

#include <map>
#include <random>

#include "serving/engine_loop.h"
#include "serving/executor.h"
#include "serving/generation.h"

namespace nybble {

// Hands jobs to the engine, and its outputs to their clients. Only work posted to the executor may call it.
class Dispatcher {
 public:
  Dispatcher(Engine& engine, Executor& executor, const ServedModel& model, const ServingOptions& options);

  // Why the engine cannot take requests.
  std::optional<std::string> trouble() const;
  // Throws if the queue has no room for so many more sequences.
  void require_room(size_t sequences) const;
  void start(Job job, const std::shared_ptr<Recipient>& recipient, const Stopwatch& arrival);
  // Fails the jobs that the engine will not finish, and keeps silent streams alive. Call it a few times a second.
  void tick();
  void fail_all(const char* message);

  EngineLoop& loop() { return loop_; }
  const Metrics& metrics() const { return metrics_; }

 private:
  struct Ticket {
    std::shared_ptr<Generation> generation;
    uint64_t first_id = 0;  // of the job
  };

  void deliver(const Output& output);
  void complete(const std::shared_ptr<Generation>& generation);
  // Takes a job's sequences out of the engine. Like fail(), it does so even if memory is short.
  void withdraw(uint64_t first_id, size_t count, const char* reason);
  void fail(Ticket ticket, RequestError::Kind kind, const char* message);

  Executor& executor_;
  const ServedModel& model_;
  size_t max_sequences_;
  double stall_seconds_;
  double keep_alive_seconds_;
  std::mt19937_64 seeds_;
  Metrics metrics_;
  std::map<uint64_t, Ticket> tickets_;  // by the engine's id
  EngineLoop loop_;
};

}  // namespace nybble
