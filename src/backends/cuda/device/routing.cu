// Routing: a warp chooses for each token and sorts its pairs in, and the last block to finish cuts the tiles. A last
// kernel adds up each token's weighted outputs. The data are small, so latency bounds the choice, and memory that sum.

#include "backends/cuda/device/choice.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp;

// Shared memory has a count for each expert, which a lone block uses, and then each warp's keys.
__global__ void __launch_bounds__(2 * kThreads) route(const RouteArgs args) {
  extern __shared__ int own_counts[];
  __shared__ int used_tiles;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int token = blockIdx.x * (blockDim.x / kWarp) + warp;
  auto* keys = reinterpret_cast<uint32_t*>(own_counts) + args.rule.members() + warp * args.rule.experts;
  if (args.tokens == 1) {
    let_next_kernel_start();
    wait_for_last_kernel();
    if (warp == 0) route_single_token(args, args.logits.row<float>(0), keys, lane);
    return;
  }
  for (int expert = threadIdx.x; expert < args.rule.members(); expert += blockDim.x) own_counts[expert] = 0;
  if (threadIdx.x == 0) used_tiles = 0;
  __syncthreads();
  wait_for_last_kernel();
  let_next_kernel_start();
  const PairCounts counts = gridDim.x == 1 ? PairCounts{own_counts} : PairCounts{args.counts, kCountStride};
  if (token < args.tokens) route_token(args, token, args.logits.row<float>(token), keys, counts, lane);
  __syncthreads();
  if (gridDim.x == 1 || arrives_last(args.arrivals, gridDim.x)) cut_tiles(args, counts, used_tiles);
}

__global__ void __launch_bounds__(kThreads) route_to_every_expert(const RouteArgs args) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const DeviceRoutes& routes = args.routes;
  const int place = blockIdx.x * kThreads + threadIdx.x;
  const int expert = place / args.tokens;
  const int token = place % args.tokens;
  if (expert >= args.rule.experts) return;
  routes.pairs[place] = token * args.rule.experts + expert;
  routes.choices[token * args.rule.experts + expert] = expert;
  if (token % routes.tile_rows != 0) return;
  routes.tiles[expert * ceil_div(args.tokens, routes.tile_rows) + token / routes.tile_rows] = {
      expert, place, min(routes.tile_rows, args.tokens - token)};
}

// A thread takes four columns of a token. Rows are padded, so the last may read past their end.
template <bool kAdds>
__global__ void __launch_bounds__(128)
    combine(const float* weights, int top_k, const Matrix outputs, const Matrix residual) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= residual.columns) return;
  float* sums = residual.row<float>(blockIdx.x) + column;
  float4 sum = kAdds ? *reinterpret_cast<const float4*>(sums) : float4{};
#pragma unroll 4
  for (int pair = blockIdx.x * top_k; pair < (blockIdx.x + 1) * top_k; ++pair) {
    const uint2 bits = *reinterpret_cast<const uint2*>(outputs.row<uint16_t>(pair) + column);
    const float weight = weights[pair];
    sum = {fmaf(weight, decode_bf16(bits.x), sum.x), fmaf(weight, decode_bf16(bits.x >> 16), sum.y),
           fmaf(weight, decode_bf16(bits.y), sum.z), fmaf(weight, decode_bf16(bits.y >> 16), sum.w)};
  }
  const float values[] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i >= residual.columns) return;
    if (kAdds) sums[i] = values[i];
    if (!kAdds) residual.row<uint16_t>(blockIdx.x)[column + i] = to_bf16(values[i]);
  }
}

}  // namespace

cudaError_t launch_route(const Queue& queue, const RouteArgs& args) {
  if (args.rule.scoring == Scoring::kEveryExpert) {
    return launch(queue, route_to_every_expert, ceil_div(args.tokens * args.rule.experts, kThreads), kThreads, 0, args);
  }
  // A lone block needs no counts in global memory.
  const bool doubles = args.tokens > kWarps && args.tokens <= 2 * kWarps && 2 * args.rule.experts <= kMaxExperts;
  const int warps = doubles ? 2 * kWarps : kWarps;
  return launch(queue, route, ceil_div(args.tokens, warps), warps * kWarp,
                sizeof(uint32_t) * (1 + warps) * args.rule.members(), args);
}

cudaError_t launch_combine(const Queue& queue, const DeviceRoutes& routes, int top_k, const Matrix& outputs,
                           const Matrix& residual, int tokens) {
  return launch(queue, residual.type == Element::kF32 ? combine<true> : combine<false>,
                dim3(tokens, ceil_div(residual.columns, 4 * 128)), 128, 0, routes.weights, top_k, outputs, residual);
}

}  // namespace nybble::cuda
