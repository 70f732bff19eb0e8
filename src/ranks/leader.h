#pragma once

// Starts and supervises the processes of tensor parallelism when mpirun has not. The leader's Runner starts them, and
// `nybble rank` is what each runs.

#include <memory>

#include "ranks/local_group.h"

namespace nybble::ranks {

// Starts the other ranks as `nybble rank INDEX COUNT`, and watches them. When one dies or the group goes, all are
// ended.
//
// With `owns_process`, this process is the program. It exits if the group is still there some seconds after a loss,
// since a device may then hang in any call. Otherwise the program is bin/nybble in a folder above this library.
std::unique_ptr<RankGroup> start_followers(int count, int threads_a_rank, bool owns_process);

// Ends this process, a follower, once its leader has ended.
void end_with_leader(const LocalGroup& group);

}  // namespace nybble::ranks
