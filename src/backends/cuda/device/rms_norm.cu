// RMS norm of each run of a row. A block takes one run and keeps it in registers, eight values a thread, so it waits
// for memory once: that latency bounds a single row. The weights load while the last kernel still runs.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/norm_launches.h"
#include "backends/cuda/norm_limits.h"

namespace nybble::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kHeld = kMaxNormSize / kMaxThreads;

NYBBLE_DEVICE float widened(float value) { return value; }
NYBBLE_DEVICE float widened(uint16_t value) { return decode_bf16(value); }
NYBBLE_DEVICE void put(float* to, float value) { *to = value; }
NYBBLE_DEVICE void put(uint16_t* to, float value) { *to = to_bf16(value); }

template <typename Input, typename Output, bool kAdds>
__global__ void __launch_bounds__(kMaxThreads) rms_norm(const NormArgs args) {
  let_next_kernel_start();
  const Input* from = args.input.row<Input>(blockIdx.x) + blockIdx.y * args.size;
  Output* to = args.output.row<Output>(blockIdx.x) + blockIdx.y * args.size;
  const auto for_own_places = [&](const auto& action) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (const int i = threadIdx.x + k * blockDim.x; i < args.size) action(k, i);
    }
  };
  float weights[kHeld] = {};
  for_own_places([&](int k, int i) { weights[k] = __ldg(args.weights + blockIdx.y * args.weight_stride + i); });

  wait_for_last_kernel();
  Input values[kHeld] = {};
  Output before[kHeld] = {};
  for_own_places([&](int k, int i) {
    values[k] = from[i];
    if (kAdds) before[k] = to[i];
  });
  float squares = 0;
#pragma unroll
  for (const Input value : values) squares = fmaf(widened(value), widened(value), squares);
  const float inverse = rsqrtf(reduce_block(squares, 0.0F, Add()) / args.size + args.epsilon);
  for_own_places([&](int k, int i) {
    const float value = widened(values[k]) * inverse * weights[k];
    put(to + i, kAdds ? (widened(before[k]) + value) * args.sum_factor : value);
  });
}

template <typename Input, typename Output>
auto* kernel_for(const NormArgs& args) {
  return args.adds ? rms_norm<Input, Output, true> : rms_norm<Input, Output, false>;
}

template <typename Input>
auto* kernel_reading(const NormArgs& args) {
  return args.output.type == Element::kF32 ? kernel_for<Input, float>(args) : kernel_for<Input, uint16_t>(args);
}

}  // namespace

cudaError_t launch_rms_norm(const Queue& queue, const NormArgs& args, int rows) {
  return launch(queue, args.input.type == Element::kF32 ? kernel_reading<float>(args) : kernel_reading<uint16_t>(args),
                dim3(rows, args.output.columns / args.size), round_up(ceil_div(args.size, kHeld), kWarp), 0, args);
}

}  // namespace nybble::cuda
