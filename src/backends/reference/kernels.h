#pragma once

// The emulation's rows of the kernel table. backends/registry/ puts them after every back end's own, so that selection
// always finds a kernel.

#include "ops/selection.h"

namespace nybble::reference {

// The last rows of the kernel table. Every back end has an emulation, and it accepts everything.
KernelTable kernels();

}  // namespace nybble::reference
