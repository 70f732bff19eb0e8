// Routing: a warp chooses for each token, and the last block to finish sorts the pairs by expert and cuts them into
// tiles. The order within an expert depends on timing, but no row of a GEMM depends on its place. A last kernel adds up
// each token's weighted outputs. The data are small, so latency bounds the choice, and memory that sum.

#include "backends/cuda/device/choice.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp;

NYBBLE_DEVICE void sort_pairs(const RouteArgs& args, int* counts) {
  const DeviceRoutes& routes = args.routes;
  const int members = args.rule.members();
  const int pairs = args.tokens * args.rule.places();
  int* places = counts + members;
  int* first_tiles = places + members;
  __shared__ int used_tiles;
  for (int expert = threadIdx.x; expert < members; expert += kThreads) counts[expert] = 0;
  __syncthreads();
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += kThreads) atomicAdd(counts + __ldcg(routes.choices + pair), 1);
  __syncthreads();
  if (threadIdx.x < kWarp) {
    int2 before = {};
    for (int first = 0; first < members; first += kWarp) {
      const int expert = first + threadIdx.x;
      const int count = expert < members ? counts[expert] : 0;
      const int2 own = {count, ceil_div(count, routes.tile_rows)};
      int2 sum = own;
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int2 other = {__shfl_up_sync(kAllLanes, sum.x, distance), __shfl_up_sync(kAllLanes, sum.y, distance)};
        if (threadIdx.x >= distance) sum = {sum.x + other.x, sum.y + other.y};
      }
      if (expert < members) {
        places[expert] = before.x + sum.x - own.x;
        first_tiles[expert] = before.y + sum.y - own.y;
      }
      before = {before.x + __shfl_sync(kAllLanes, sum.x, kWarp - 1),
                before.y + __shfl_sync(kAllLanes, sum.y, kWarp - 1)};
    }
    if (threadIdx.x == 0) used_tiles = before.y;
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < members; expert += kThreads) {
    for (int done = 0, tile = first_tiles[expert]; done < counts[expert]; done += routes.tile_rows, ++tile) {
      routes.tiles[tile] = {expert, places[expert] + done, min(routes.tile_rows, counts[expert] - done)};
    }
  }
  for (int tile = used_tiles + threadIdx.x; tile < routes.max_tiles; tile += kThreads) routes.tiles[tile] = {};
  __syncthreads();
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pairs; pair += kThreads)
    routes.pairs[atomicAdd(places + __ldcg(routes.choices + pair), 1)] = pair;
}

__global__ void __launch_bounds__(kThreads) route(const RouteArgs args) {
  extern __shared__ uint32_t keys[];
  let_next_kernel_start();
  wait_for_last_kernel();
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int token = blockIdx.x * kWarps + warp;
  if (args.tokens == 1) {
    if (warp == 0) route_single_token(args, args.logits.row<float>(0), keys, lane);
    return;
  }
  if (token < args.tokens) choose(args, token, args.logits.row<float>(token), keys + warp * args.rule.experts, lane);
  __syncthreads();
  if (gridDim.x == 1 || arrives_last(args.arrivals, gridDim.x)) sort_pairs(args, reinterpret_cast<int*>(keys));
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
  return launch(queue, route, ceil_div(args.tokens, kWarps), kThreads, sizeof(uint32_t) * kWarps * args.rule.members(),
                args);
}

cudaError_t launch_combine(const Queue& queue, const DeviceRoutes& routes, int top_k, const Matrix& outputs,
                           const Matrix& residual, int tokens) {
  return launch(queue, residual.type == Element::kF32 ? combine<true> : combine<false>,
                dim3(tokens, ceil_div(residual.columns, 4 * 128)), 128, 0, routes.weights, top_k, outputs, residual);
}

}  // namespace nybble::cuda
