#include "engine/runner.h"

#include <utility>

#include "backends/registry/registry.h"
#include "base/interruption.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "engine/encoder_team.h"
#include "engine/padding.h"
#include "engine/rank_messages.h"
#include "ops/device_error.h"
#include "ranks/leader.h"
#include "ranks/mpi_group.h"

namespace nybble {
namespace {

std::unique_ptr<RankGroup> lead_ranks(const Plan& plan) {
  const RankOptions& options = plan.options.ranks;
  if (options.count == 1 || options.leader_alone) return nullptr;
  if (plan.platform.device != Device::kCpu && options.on_host > plan.platform.devices) {
    warning("{} ranks share {} GPU{}, which is slower than a rank for each", options.on_host, plan.platform.devices,
            plan.platform.devices == 1 ? "" : "s");
  }
  if (options.under_mpirun) return ranks::join_mpi(ranks::mpi_launch().value());
  return ranks::start_followers(options.count, plan.options.threads, options.owns_process);
}

}  // namespace

Runner::Runner(Plan plan, const KernelLoader& loader) : led_ranks_(lead_ranks(plan)), ranks_(led_ranks_.get()) {
  if (ranks_ != nullptr) {
    message_ = write_plan(plan);
    ranks_->broadcast(message_);
  }
  load(plan, loader);
}

Runner::Runner(Plan plan, RankGroup& ranks) : ranks_(&ranks) { load(plan, {}); }

Runner::~Runner() {
  model_.reset();
  backend_.reset();
  try {
    if (led_ranks_ && is_in_step_) led_ranks_->close();
  } catch (const std::exception&) {
    log_failure("the ranks did not end in order", std::current_exception());
  }
}

void Runner::load(Plan& plan, const KernelLoader& loader) {
  const auto check_ranks = [&] {
    if (ranks_ != nullptr) ranks_->check();
  };
  const Interruption watch(check_ranks);
  BackendOptions options = plan.backend;
  if (plan.model->uses_host) host_backend_ = create_backend(detect_platform("cpu"), options);
  options.ranks = ranks_;
  options.replays_steps = plan.options.offload_bytes == 0 && !plan.model->uses_host;
  backend_ = create_backend(plan.platform, options);
  model_ = std::move(plan.model);
  may_run_ahead_ = backend_->is_asynchronous() && !model_->reads_tokens_on_host();
  load_kernels(*model_, *backend_, host_backend_.get(), loader);
  for (const AttentionSlot& slot : model_->attentions)
    slot.kernel->allocate_cache(plan.memory.pages_of(slot.layer.kv_kind));
  for (const OpSlot& slot : model_->ops) {
    if (slot.selection.bytes > 0) slot.kernel->allocate_state(plan.memory.units_of(slot));
  }
  limits_ = options.limits;
  if (plan.memory.spare_pages > 0) padded_pools_ = plan.memory.kv_kinds;
  model_->allocate_activations(*backend_, host_backend_.get(), options.limits);
  if (ranks_ != nullptr) ranks_->meet();
}

void Runner::in_step_with_ranks(FunctionRef<void()> work) {
  // A device may notice a dead rank before the group can say which it was.
  constexpr double kSecondsToNameIt = 0.5;
  if (!led_ranks_) return work();
  try {
    work();
  } catch (const std::exception&) {
    is_in_step_ = false;
    for (const Stopwatch clock; clock.seconds() < kSecondsToNameIt; Interruption::sleep(0.01)) ranks_->check();
    throw DeviceError(fmt::format("rank 0 failed: {}", cause_of(std::current_exception())));
  }
}

void Runner::start(const Step& planned) {
  const bool pads = !padded_pools_.empty() && pad_to_bucket(planned, limits_, padded_pools_, padded_);
  const Step& step = pads ? padded_ : planned;
  if (led_ranks_) write_step(step, message_);
  in_step_with_ranks([&] {
    if (led_ranks_) led_ranks_->broadcast(message_);
    const auto run = [&] { backend_->start_step(step, [&] { model_->forward(step); }); };
    if (host_backend_ == nullptr) return run();
    host_backend_->start_step(step, run);
    host_backend_->finish_step();
  });
  outputs_[started_++ % 2] = planned.outputs();
}

void Runner::wait_for_step() {
  std::span<const int32_t>& tokens = sampled_[waited_for_++ % 2];
  in_step_with_ranks([&] { tokens = backend_->finish_step(); });
}

std::span<const int32_t> Runner::finish() {
  const uint64_t step = finished_++;
  if (waited_for_ == step) wait_for_step();
  return sampled_[step % 2].first(outputs_[step % 2]);
}

void Runner::between_steps(FunctionRef<void()> work) {
  while (waited_for_ < started_) wait_for_step();
  in_step_with_ranks(work);
}

void Runner::load_adapter(int slot, const Adapter& adapter) {
  std::string message = led_ranks_ ? write_adapter(slot, adapter) : "";
  between_steps([&] {
    if (led_ranks_) led_ranks_->broadcast(message);
    model_->load_adapter(slot, adapter);
  });
}

// Every rank gets the same logits and draws the same tokens, so nothing comes back to the leader.
void follow(RankGroup& ranks, const std::filesystem::path& folder) {
  std::string message;
  ranks.broadcast(message);
  Plan plan = read_plan(message);
  plan.platform.index += ranks.on_host().index % plan.platform.devices;
  Description own =
      describe_rank(folder.empty() ? plan.folder : folder, plan.platform, plan.options, ranks.rank().index);
  plan.model = std::move(own.model);
  const Platform platform = plan.platform;
  Runner runner(std::move(plan), ranks);
  EncoderTeam encoders(std::move(own.encoders), platform, {}, runner);
  Step step;
  for (bool is_first = true;;) {
    ranks.broadcast(message);
    if (message.empty()) break;
    if (kind_of(message) == MessageKind::kEncode) {
      encoders.obey(message);
      continue;
    }
    if (kind_of(message) == MessageKind::kAdapter) {
      const auto [slot, adapter] = read_adapter(std::exchange(message, {}));
      runner.load_adapter(slot, adapter);
      continue;
    }
    read_step(message, step);
    runner.start(step);
    if (!std::exchange(is_first, false)) runner.finish();
  }
  ranks.close();
}

}  // namespace nybble
