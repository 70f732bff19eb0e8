#pragma once

// Launches the kernels that quantize weights and round activations outside any GEMM (device/quantizers.cu). backend.cpp
// calls them for Backend::quantize() and round(), which the Python ops use.

#include "backends/cuda/launches.h"
#include "formats/packed_matrix.h"

namespace nybble::cuda {

cudaError_t launch_quantize(const Queue& queue, const Matrix& weights, const PackedMatrix& packed);
cudaError_t launch_round(const Queue& queue, const ActivationRounding& rounding, const Matrix& from, const Matrix& to,
                         int rows);

}  // namespace nybble::cuda
