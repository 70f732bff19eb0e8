#pragma once

#include "backends/cuda/launches.h"
#include "formats/packed_matrix.h"

namespace nybble::cuda {

cudaError_t launch_quantize(const Queue& queue, const Matrix& weights, const PackedMatrix& packed);
cudaError_t launch_round(const Queue& queue, const ActivationRounding& rounding, const Matrix& from, const Matrix& to,
                         int rows);

}  // namespace nybble::cuda
