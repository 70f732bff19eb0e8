#pragma once

#include <random>
#include <unordered_map>

#include "server/engine_loop.h"
#include "server/generation.h"

namespace nybble::server {

// Hands jobs to the engine, and its outputs to their clients. Lives on the HTTP thread.
class Dispatcher {
 public:
  Dispatcher(Engine& engine, HttpServer& http, const ServedModel& model, const Options& options);

  // Throws if the queue has no room for so many more sequences.
  void require_room(size_t sequences) const;
  void start(Job job, const std::shared_ptr<Exchange>& exchange, const Stopwatch& arrival);
  void fail_all(const ApiError& error);

  EngineLoop& loop() { return loop_; }
  const Metrics& metrics() const { return metrics_; }

 private:
  struct Ticket {
    std::shared_ptr<Generation> generation;
    int choice = 0;
  };

  void deliver(const Output& output);
  void complete(const std::shared_ptr<Generation>& generation);
  // Takes a job's sequences out of the engine.
  void withdraw(uint64_t first_id, size_t count, const char* reason);
  void fail(uint64_t id, const ApiError& error);

  HttpServer& http_;
  const ServedModel& model_;
  size_t most_sequences_;
  std::mt19937_64 seeds_;
  Metrics metrics_;
  std::unordered_map<uint64_t, Ticket> tickets_;  // by the engine's id
  EngineLoop loop_;
};

}  // namespace nybble::server
