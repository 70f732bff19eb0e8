#include "ranks/mpi_binding.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/machine.h"
#include "base/strings.h"

namespace nybble::ranks {
namespace {

// mpirun passes its options on as variables.
std::optional<std::string> mpirun_setting(const std::string& name) {
  return environment_variable(("OMPI_MCA_" + name).c_str());
}

bool is_bound_by_default() {
  constexpr auto kRequests = std::to_array({"hwloc_base_binding_policy", "hwloc_base_cpu_set", "hwloc_base_cpu_list",
                                            "orte_rankfile", "rmaps_rank_file_path", "rmaps_base_cpus_per_proc"});
  const std::string mapping = ascii_lower(mpirun_setting("rmaps_base_mapping_policy").value_or(""));
  return mpirun_setting("orte_bound_at_launch") && mapping.find("pe=") == std::string::npos &&
         std::ranges::none_of(kRequests, [](const char* name) { return mpirun_setting(name).has_value(); });
}

// The parent is mpirun or its daemon on this machine.
void take_parents_cores() {
  cpu_set_t cores;
  if (::sched_getaffinity(::getppid(), sizeof cores, &cores) == 0) ::sched_setaffinity(0, sizeof cores, &cores);
}

}  // namespace

void lift_default_binding() {
  if (is_bound_by_default() && usable_cores() == 1) take_parents_cores();
}

int cores_of_rank(const Launch& launch) {
  const int own = usable_cores();
  int all = own;
  // usable_cores() counts those of the calling thread.
  if (cpu_set_t bound; ::sched_getaffinity(0, sizeof bound, &bound) == 0) {
    take_parents_cores();
    all = usable_cores();
    ::sched_setaffinity(0, sizeof bound, &bound);
  }
  return std::clamp(all / launch.on_host.count, 1, own);
}

}  // namespace nybble::ranks
