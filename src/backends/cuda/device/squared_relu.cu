// max(x, 0)^2. A thread takes eight values in one load. Latency bounds a few rows, and memory many.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/squared_relu_launches.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

NYBBLE_DEVICE uint32_t squared(uint32_t pair) {
  const uint32_t positive = as_bits(__hmax2_nan(as_pair(pair), as_pair(0)));
  return multiply_pairs(positive, positive);
}

__global__ void __launch_bounds__(kThreads) squared_relu(const Matrix input, const Matrix output) {
  let_next_kernel_start();
  const int eight = blockIdx.y * kThreads + threadIdx.x;
  wait_for_last_kernel();
  if (8 * eight >= output.columns) return;
  const uint4 pairs = reinterpret_cast<const uint4*>(input.row<uint16_t>(blockIdx.x))[eight];
  reinterpret_cast<uint4*>(output.row<uint16_t>(blockIdx.x))[eight] = {squared(pairs.x), squared(pairs.y),
                                                                       squared(pairs.z), squared(pairs.w)};
}

}  // namespace

cudaError_t launch_squared_relu(const Queue& queue, const Matrix& input, const Matrix& output, int rows) {
  return launch(queue, squared_relu, dim3(rows, ceil_div(output.columns, 8 * kThreads)), kThreads, 0, input, output);
}

}  // namespace nybble::cuda
