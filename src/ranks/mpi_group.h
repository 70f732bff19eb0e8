#pragma once

// A RankGroup for processes that Open MPI's mpirun has started, on any machines. The Runner and `nybble rank` join it.

#include <cstdint>
#include <memory>
#include <optional>

#include "ops/ranks.h"

namespace nybble::ranks {

struct Launch {
  Rank rank;
  Rank on_host;
};

// Nothing unless mpirun started this process and others.
std::optional<Launch> mpi_launch();

// The least of the values that all ranks give. All must call it, before join_mpi().
uint64_t least_over_ranks(const Launch& launch, uint64_t own);

// At most once in a process. Unless the group is closed, mpirun takes the process's end for a failure and stops all.
std::unique_ptr<RankGroup> join_mpi(const Launch& launch);

}  // namespace nybble::ranks
