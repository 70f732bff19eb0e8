#pragma once

// Describes a matrix in device memory to TMA, for the kernels that have it copy their tiles.

#include <cuda.h>

#include <array>

namespace nybble::cuda {

// Sizes are {columns, rows}. What a box has outside the matrix reads as zero.
CUtensorMap tensor_map(const void* data, CUtensorMapDataType type, std::array<int, 2> size, cuuint64_t row_bytes,
                       std::array<int, 2> box, CUtensorMapSwizzle swizzle);

}  // namespace nybble::cuda
