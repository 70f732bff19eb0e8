// Adds a block's result to the four streams of hyper-connections, and mixes them. A thread takes four columns of all
// four streams, and each warp balances the matrix for itself, an entry a lane. Memory bounds a prompt.
//
// For a single row that chain of divisions would bound it. But the logits were made before the block, so a warp reads
// and balances them while the last kernel still runs. It reads them again after the wait, and starts over if they
// have changed.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/hyper_launches.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kStreams = 4;
constexpr int kEntries = kStreams * kStreams;

// Over the four lanes that lie `apart`.
NYBBLE_DEVICE float over_line(float value, int apart, auto combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, apart));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2 * apart));
}

// Lane 4i + j has the logit of entry (i, j) and gets that entry, and lane 16 + j does the same for post[j].
NYBBLE_DEVICE float balanced(const HyperWriteArgs& args, float logit, float bias) {
  const auto divided = [](float entry, int apart, float epsilon) {
    return __fdividef(entry, over_line(entry, apart, Add()) + epsilon);
  };
  const float raw = fmaf(args.matrix_scale, logit, bias);
  float entry = divided(expf(raw - over_line(raw, 1, Larger())), 1, 0) + args.epsilon;
#pragma unroll 1
  for (int round = 0; round < args.rounds; ++round) {
    if (round > 0) entry = divided(entry, 1, args.epsilon);
    entry = divided(entry, kStreams, args.epsilon);
  }
  return threadIdx.x % kWarp < kEntries ? entry : __fdividef(2, 1 + expf(-fmaf(args.post_scale, logit, bias)));
}

__global__ void __launch_bounds__(kThreads) hyper_write(const __grid_constant__ HyperWriteArgs args) {
  let_next_kernel_start();
  const int lane = threadIdx.x % kWarp;
  const int own = lane < kEntries ? kStreams + lane : lane % kStreams;
  const volatile float* logit_at = args.logits.row<float>(blockIdx.x) + own;
  const float bias = args.biases[own];
  const int fours = args.result.columns / 4;
  const int four = blockIdx.y * kThreads + threadIdx.x;
  auto* streams = reinterpret_cast<float4*>(args.streams.row<float>(blockIdx.x));

  float4 result;
  float4 before[kStreams];
  float factor;
  float logit = *logit_at;
#pragma unroll 1
  for (bool is_settled = false; !is_settled;) {
    factor = balanced(args, logit, bias);
    asm volatile("" : "+f"(factor));
    wait_for_last_kernel();
    const float guess = logit;
    logit = *logit_at;
    result = reinterpret_cast<const float4*>(args.result.row<float>(blockIdx.x))[min(four, fours - 1)];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) before[i] = four < fours ? streams[i * fours + four] : float4{};
    is_settled = __all_sync(kAllLanes, __float_as_uint(logit) == __float_as_uint(guess));
  }
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    const float post = __shfl_sync(kAllLanes, factor, kEntries + j);
    float4 sum = {post * result.x, post * result.y, post * result.z, post * result.w};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      const float entry = __shfl_sync(kAllLanes, factor, i * kStreams + j);
      sum = {fmaf(entry, before[i].x, sum.x), fmaf(entry, before[i].y, sum.y), fmaf(entry, before[i].z, sum.z),
             fmaf(entry, before[i].w, sum.w)};
    }
    if (four < fours) streams[j * fours + four] = sum;
  }
}

}  // namespace

cudaError_t launch_hyper_write(const Queue& queue, const HyperWriteArgs& args, int rows) {
  return launch(queue, hyper_write, dim3(rows, ceil_div(args.result.columns, 4 * kThreads)), kThreads, 0, args);
}

}  // namespace nybble::cuda
