#pragma once

// The model runner, which executes steps on this rank's back end. The Engine owns the leader's, which also sends each
// step to the other ranks; `nybble rank` runs follow().

#include <array>
#include <memory>
#include <span>

#include "engine/kernel_loader.h"
#include "engine/plan.h"

namespace nybble {

// A rank's part of the model, loaded on its device. The leader's makes the other ranks run each step too.
class Runner {
 public:
  // The leader's, which starts any others.
  Runner(Plan plan, const KernelLoader& loader);
  // A follower's.
  Runner(Plan plan, RankGroup& ranks);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  const Model& model() const { return *model_; }
  Backend& backend() const { return *backend_; }
  RankGroup* ranks() const { return ranks_; }
  // Whether a step may start before the one before it has finished, and gains by that.
  bool may_run_ahead() const { return may_run_ahead_; }
  // See RankGroup::loss().
  std::exception_ptr lost_rank() const { return ranks_ == nullptr ? nullptr : ranks_->loss(); }

  // As Backend::start_step() and finish_step(). Among ranks every failure is a DeviceError, since they are then out of
  // step.
  void start(const Step& planned);
  std::span<const int32_t> finish();
  void finish_all() {
    while (finished_ < started_) finish();
  }
  // On every rank, for the steps that start after it.
  void load_adapter(int slot, const Adapter& adapter);
  // Runs other work that all ranks do together, once the device is through with all steps. Those are still to finish().
  void between_steps(FunctionRef<void()> work);

 private:
  void load(Plan& plan, const KernelLoader& loader);
  void wait_for_step();
  void in_step_with_ranks(FunctionRef<void()> work);

  std::unique_ptr<RankGroup> led_ranks_;
  RankGroup* ranks_ = nullptr;
  bool is_in_step_ = true;
  bool may_run_ahead_ = false;
  std::string message_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Backend> host_backend_;
  std::unique_ptr<Model> model_;
  StepLimits limits_;
  std::vector<KvKind> padded_pools_;  // empty if steps are not padded
  Step padded_;
  std::array<int, 2> outputs_{};  // of the unfinished steps, without their padding
  std::array<std::span<const int32_t>, 2> sampled_;
  uint64_t started_ = 0;
  uint64_t waited_for_ = 0;
  uint64_t finished_ = 0;
};

// The whole life of a follower, until the leader closes the group. `folder` holds the model, if not where the leader's
// does.
void follow(RankGroup& ranks, const std::filesystem::path& folder = {});

}  // namespace nybble
