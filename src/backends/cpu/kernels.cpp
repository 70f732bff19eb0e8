#include "backends/cpu/backend.h"

namespace nybble::cpu {

KernelTable kernels() { return {}; }

}  // namespace nybble::cpu
