// A norm and a GEMV with few outputs. A block takes two of them and reads the whole input, which bounds it. Its first
// weights are in registers before the last kernel ends, and the norm's factor is applied to the sums.

#include "backends/cuda/device/gemm_io.cuh"
#include "backends/cuda/narrow_gemv.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kHeld = 4;  // pieces a thread, at a time

// What one lane has of an operand of 16 inputs: for both rows, two neighbouring inputs and the two that lie 8 further.
struct Piece {
  uint4 weights;
  float2 gains[2];
};

struct NarrowArgs {
  GemmArgs gemm;
  const float* input;
  const float* gains;
  int inputs;
  float epsilon;
};

__global__ void __launch_bounds__(kThreads) narrow_gemv(const __grid_constant__ NarrowArgs args) {
  const GemmArgs& gemm = args.gemm;
  const float* input = args.input;
  const float* gains = args.gains;
  const int inputs = args.inputs;
  __shared__ float4 of_warps[kWarp];
  let_next_kernel_start();
  const int strip = blockIdx.x / (kStripRows / 2);
  const int first_lane = blockIdx.x % (kStripRows / 2) * 4;
  const BlockWork work(gemm, 1, 0, strip);
  const OutputPair output(gemm, work, strip, first_lane);
  const uint4* weights = reinterpret_cast<const uint4*>(work.strip_at(gemm, strip)) + first_lane + threadIdx.x % 4;
  const auto pair_at = [](const float* values, int operand, int half) {
    return reinterpret_cast<const float2*>(values)[8 * operand + 4 * half + threadIdx.x % 4];
  };

  float4 sums = {};  // both outputs, and the squares
#pragma unroll 1
  for (int start = 0; 16 * start < inputs; start += kHeld * kThreads / 4) {
    const auto for_own_operands = [&](const auto& action) {
#pragma unroll
      for (int k = 0; k < kHeld; ++k) {
        if (const int operand = start + (k * kThreads + threadIdx.x) / 4; 16 * operand < inputs) action(k, operand);
      }
    };
    Piece pieces[kHeld] = {};
    for_own_operands([&](int k, int operand) {
      pieces[k] = {weights[operand * kWarp], {pair_at(gains, operand, 0), pair_at(gains, operand, 1)}};
    });
    wait_for_last_kernel();
    float2 values[kHeld][2] = {};
    for_own_operands([&](int k, int operand) {
      values[k][0] = pair_at(input, operand, 0);
      values[k][1] = pair_at(input, operand, 1);
    });
    const auto add = [&](float2 x, float2 gain, uint32_t even, uint32_t odd) {
      sums.z = fmaf(x.x, x.x, fmaf(x.y, x.y, sums.z));
      x = {x.x * gain.x, x.y * gain.y};
      sums.x = fmaf(x.x, decode_bf16(even), fmaf(x.y, decode_bf16(even >> 16), sums.x));
      sums.y = fmaf(x.x, decode_bf16(odd), fmaf(x.y, decode_bf16(odd >> 16), sums.y));
    };
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      add(values[k][0], pieces[k].gains[0], pieces[k].weights.x, pieces[k].weights.y);
      add(values[k][1], pieces[k].gains[1], pieces[k].weights.z, pieces[k].weights.w);
    }
  }
  const auto over_warp = [](const float4& own) {
    return float4{reduce_lanes(own.x, kWarp, Add()), reduce_lanes(own.y, kWarp, Add()),
                  reduce_lanes(own.z, kWarp, Add())};
  };
  sums = over_warp(sums);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sums;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  sums = over_warp(of_warps[threadIdx.x]);
  if (threadIdx.x > 0) return;
  float3 before = output.read(gemm, 0);
  before.x = rsqrtf(sums.z / inputs + args.epsilon);
  output.write(gemm, 0, before, sums.x, sums.y);
}

}  // namespace

cudaError_t launch_narrow_gemv(const Queue& queue, const GemmArgs& gemm, const PrologueArgs& prologue) {
  const NarrowArgs args = {gemm, gemm.input.row<float>(0), prologue.constants.gains, gemm.input.columns,
                           prologue.epsilon};
  return launch(queue, narrow_gemv, ceil_div(gemm.outputs, 2), kThreads, 0, args);
}

}  // namespace nybble::cuda
