#pragma once

// The cores of a rank that mpirun has started. Unless told otherwise, Open MPI binds each of two processes to a single
// core, and each of more to a socket. The command line calls these before it starts any thread.

#include "ranks/mpi_group.h"

namespace nybble::ranks {

// Gives a process that is bound to one core those of mpirun itself, unless the user asked for that binding.
void lift_default_binding();

// Its share of the machine's cores, but no more than it is bound to.
int cores_of_rank(const Launch& launch);

}  // namespace nybble::ranks
