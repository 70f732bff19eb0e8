#include <cstdlib>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/commands.h"
#include "engine/runner.h"
#include "ranks/leader.h"
#include "ranks/mpi_binding.h"
#include "ranks/mpi_group.h"

namespace nybble::cli {
namespace {

// Each rank measures its own device, which may be on another machine, before the leader makes the plan for all.
uint64_t agree_on_memory(const ModelOptions& model, const ranks::Launch& launch) {
  const Platform own = detect_platform(model.device, launch.on_host.index);
  return ranks::least_over_ranks(launch, own.memory_bytes / ceil_div(launch.on_host.count, own.devices));
}

}  // namespace

void rank(const std::vector<std::string>& arguments) {
  const auto number = [&](size_t index) { return index < arguments.size() ? std::atoi(arguments[index].c_str()) : 0; };
  const Rank own = {number(0), number(1)};
  if (own.index < 1 || own.index >= own.count) fail("ranks are started by -tp, not by hand");
  close_descriptors_above(ranks::kInheritedDescriptor);
  ranks::LocalGroup group(own);
  ranks::end_with_leader(group);
  try {
    follow(group);
  } catch (const std::exception&) {
    group.leave_reason(cause_of(std::current_exception()));
    std::_Exit(1);
  }
}

void lead_or_follow(ModelOptions& model, FunctionRef<void()> command) {
  const std::optional<ranks::Launch> launch = ranks::mpi_launch();
  if (launch) ranks::lift_default_binding();
  if (!launch || model.tensor_parallel_size == 1 || model.engine.ranks.leader_alone) return command();
  if (launch->rank.leads()) {
    model.least_rank_memory = agree_on_memory(model, *launch);
    return command();
  }
  try {
    agree_on_memory(model, *launch);
    // The leader's folder may be in another machine's cache.
    const std::filesystem::path folder = model.fetch(Fetch::kConfig);
    follow(*ranks::join_mpi(*launch), folder);
  } catch (const std::exception&) {
    fail("rank {} failed: {}", launch->rank.index, cause_of(std::current_exception()));
  }
}

}  // namespace nybble::cli
