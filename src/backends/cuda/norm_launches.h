#pragma once

// What the host asks of device/rms_norm.cu, for the norms that no GEMM has taken in. Pointers are to device memory.

#include "backends/cuda/launches.h"

namespace nybble::cuda {

struct NormArgs {
  Matrix input;
  Matrix output;
  const float* weights = nullptr;
  int size = 0;  // of a run
  float epsilon = 0;
  bool adds = false;
  float sum_factor = 1;
  int weight_stride = 0;  // from one run's to the next's
};

cudaError_t launch_rms_norm(const Queue& queue, const NormArgs& args, int rows);

}  // namespace nybble::cuda
