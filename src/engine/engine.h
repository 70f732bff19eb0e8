#pragma once

// The engine: callers add requests and call step(), which schedules a batch, runs the model and returns the new tokens.
// serving/'s EngineLoop drives it on a thread, and `run`, `score`, `bench` and `verify` call it directly.

#include <array>
#include <memory>
#include <random>
#include <vector>

#include "engine/kernel_loader.h"
#include "engine/plan.h"
#include "engine/request.h"
#include "engine/runner.h"
#include "engine/scheduler.h"
#include "engine/speculation/proposer.h"

namespace nybble {

// A loaded model and the requests that it is working on. Not thread-safe.
class Engine {
 public:
  // Loads the weights.
  explicit Engine(Plan plan, const KernelLoader& loader = {});

  int vocabulary() const { return limits_.vocabulary; }
  int max_context() const { return limits_.context; }
  const StepLimits& limits() const { return limits_; }
  int pages_in_use() const { return scheduler_.pages_in_use(); }
  SchedulerStats stats() const;
  const Model& model() const { return runner_.model(); }
  Work work() const { return runner_.backend().work(); }
  // The failure that names a rank that has died, after which no step can run. This alone is safe on any thread.
  std::exception_ptr lost_rank() const { return runner_.lost_rank(); }

  // Fails, and changes nothing, if the request cannot run. Returns the id that its outputs carry.
  uint64_t add(Request request);
  // The same for the choices of one client's request, which get ids from `first_id` up, and compute a prompt that they
  // share once. The caller then numbers all requests itself, in rising order.
  void add(uint64_t first_id, std::vector<Request> choices);
  void reset_prefix_cache() { scheduler_.forget_all(); }
  void cancel(uint64_t id) { scheduler_.remove(id); }

  bool busy() const { return !scheduler_.empty() || finished_steps_ < started_steps_; }
  // Finishes one step, or none while every request waits for a mask or an encoder.
  // With drafts, a request may get several outputs.
  std::vector<Output> step();
  // Drops all requests, after which an engine that has thrown anything but a DeviceError is as good as new.
  void abandon();

 private:
  void start_step();
  void finish_step(std::vector<Output>& outputs);
  void end_failed_constraints(std::vector<Output>& outputs);
  bool settle_draft(const PlannedStep& planned, int output);
  void finish_pooling(const PlannedStep& planned, std::vector<Output>& outputs);
  Output accept(const PlannedStep::Owner& owner, int output, int32_t token);

  StepLimits limits_;
  bool pools_;
  SpeculationOptions speculation_;
  MaskMaker masks_;
  EncoderCache encoders_;
  Scheduler scheduler_;
  Runner runner_;
  std::unique_ptr<Proposer> proposer_;
  DraftStats draft_stats_;
  std::array<PlannedStep, 2> steps_;
  uint64_t started_steps_ = 0;
  uint64_t finished_steps_ = 0;
  Stopwatch step_clock_;
  double last_step_seconds_ = 0;
  uint64_t next_id_ = 0;
  std::mt19937_64 seeds_{std::random_device{}()};
  std::vector<float> scored_logits_;
};

}  // namespace nybble
