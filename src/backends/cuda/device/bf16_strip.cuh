#pragma once

// Finds one weight in a strip of bf16, whose order is that of mma's operand registers. It is for kernels that read
// single weights and not whole operands, in emulation.cu and rows.cu.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/weight_layout.h"

namespace nybble::cuda {

// Where a weight lies in a bf16 strip: [operand of 16 inputs][lane][register][half].
NYBBLE_DEVICE int bf16_strip_index(int row, int input) {
  const int lane = row / 2 * 4 + input % 8 / 2;
  return ((input / 16 * kWarp + lane) * 4 + input % 16 / 8 * 2 + row % 2) * 2 + input % 2;
}

}  // namespace nybble::cuda
