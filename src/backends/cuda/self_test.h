#pragma once

// The check that guards the GEMMs on Ada's and Blackwell's tensor cores, which were written without those cards.
// detect_platform() runs it, and the kernel table refuses a row that failed.

#include "backends/cuda/weight_layout.h"
#include "ops/selection.h"

namespace nybble::cuda {

// Multiplies a small layer of each form of the instruction, through `load` and through the emulation.
SelfTest test_narrow_mma(const Platform& platform, NarrowMma mma, LinearLoader load);

}  // namespace nybble::cuda
