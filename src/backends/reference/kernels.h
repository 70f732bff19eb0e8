#pragma once

#include "ops/selection.h"

namespace nybble::reference {

// The last rows of the kernel table. Every back end has a kernel of this name, and it accepts everything.
KernelTable kernels();

}  // namespace nybble::reference
