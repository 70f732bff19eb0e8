#pragma once

// CUDA's meaning of the names that the kernels of portable ops are written in. portable_args.h lists them.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/portable_launches.h"

namespace nybble::cuda::portable {

using gpu::kOutputOperand;
using gpu::kSequenceWords;
using gpu::kTokensOfPage;

struct Tensor {
  void* data;
  int stride;
  int columns;
  int is_bf16;
};

NYBBLE_DEVICE float load(const Tensor& tensor, int row, int column) {
  const size_t index = static_cast<size_t>(row) * tensor.stride + column;
  return tensor.is_bf16 ? decode_bf16(static_cast<const uint16_t*>(tensor.data)[index])
                        : static_cast<const float*>(tensor.data)[index];
}

NYBBLE_DEVICE void store(const Tensor& tensor, int row, int column, float value) {
  const size_t index = static_cast<size_t>(row) * tensor.stride + column;
  if (tensor.is_bf16) static_cast<uint16_t*>(tensor.data)[index] = to_bf16(value);
  if (!tensor.is_bf16) static_cast<float*>(tensor.data)[index] = value;
}

NYBBLE_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
NYBBLE_DEVICE float silu(float x) { return x * sigmoid(x); }
NYBBLE_DEVICE float gated_by(float x, float up, float alpha, float limit, float offset, float cubic) {
  return gated({alpha, limit, offset, cubic}, x, up);
}
NYBBLE_DEVICE float group_sum(float value, int /*scratch*/) { return reduce_block(value, 0.0F, Add()); }

template <typename Kernel>
__global__ void __launch_bounds__(256) run(const PortablePointers pointers, const gpu::PortableArgs args) {
  if constexpr (!Kernel::kIsEarly) {
    let_next_kernel_start();
    wait_for_last_kernel();
  }
  Kernel::body(pointers, pointers.constants, pointers.state, pointers.step, args);
}

template <typename Kernel>
cudaError_t launch_kernel(const Queue& queue, dim3 blocks, int threads, const PortablePointers& pointers,
                          const gpu::PortableArgs& args) {
  return launch(queue, run<Kernel>, blocks, threads, 0, pointers, args);
}

}  // namespace nybble::cuda::portable

// Each op's source stands in a namespace of its own.
#define PORTABLE_PARAMETERS                                                                             \
  const PortablePointers &pointers, const float *__restrict__ constants, float *state, const int *step, \
      const gpu::PortableArgs &args
#define PORTABLE_KERNEL(name) PORTABLE_BODY(false)
#define EARLY_PORTABLE_KERNEL(name) PORTABLE_BODY(true)
#define AWAIT_OPERANDS await_operands
#define PORTABLE_BODY(is_early)                          \
  struct Kernel {                                        \
    static constexpr bool kIsEarly = is_early;           \
    static NYBBLE_DEVICE void body(PORTABLE_PARAMETERS); \
  };                                                     \
  NYBBLE_DEVICE void Kernel::body(PORTABLE_PARAMETERS)
#define TENSOR(name, index)                                                                    \
  (Tensor{pointers.operands[index], args.operands[index].stride, args.operands[index].columns, \
          args.operands[index].is_bf16})
#define CACHE (Tensor{state, args.cached_columns, args.cached_columns, 1})
#define DEVICE_FUNCTION NYBBLE_DEVICE
#define GLOBAL
#define SHARED __shared__
#define BLOCK_X static_cast<int>(blockIdx.x)
#define BLOCK_Y static_cast<int>(blockIdx.y)
#define BLOCK_Z static_cast<int>(blockIdx.z)
#define THREAD static_cast<int>(threadIdx.x)
#define THREADS static_cast<int>(blockDim.x)
#define BARRIER() __syncthreads()
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
#define REDUCTION_SCRATCH(name) constexpr int name = 0
