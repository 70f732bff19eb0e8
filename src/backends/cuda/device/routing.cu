// Routing: a warp chooses for each token, and the last block to finish sorts the pairs by expert and cuts them into
// tiles. The order within an expert depends on timing, but no row of a GEMM depends on its place. A last kernel adds up
// each token's weighted outputs. The data are small, so latency bounds the choice, and memory that sum.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/routing_launches.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp;
constexpr int kHeld = 8;  // logits that a lane loads at once

NYBBLE_DEVICE float key_value(uint32_t key) { return bits_float(key >> 31 ? key & 0x7FFFFFFF : ~key); }

NYBBLE_DEVICE void drop_worse_groups(const RoutingRule& rule, uint32_t* keys, int lane) {
  const int size = rule.experts / rule.groups;
  uint32_t first = 0;
  uint32_t second = 0;
  for (int i = 0; lane < rule.groups && i < size; ++i) {
    second = max(second, min(first, keys[lane * size + i]));
    first = max(first, keys[lane * size + i]);
  }
  const uint32_t own = lane < rule.groups ? choice_key(key_value(first) + key_value(second)) : 0;
  int better = 0;
  for (int group = 0; group < rule.groups; ++group) {
    const uint32_t other = __shfl_sync(kAllLanes, own, group);
    better += other > own || (other == own && group < lane) ? 1 : 0;
  }
  for (int i = 0; lane < rule.groups && better >= rule.kept_groups && i < size; ++i) keys[lane * size + i] = 0;
  __syncwarp();
}

// Lane p returns the expert in place p. Up to kHeld keys a lane stay in registers.
NYBBLE_DEVICE int take_choices(const RoutingRule& rule, uint32_t* keys, int lane) {
  uint32_t held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = i * kWarp + lane < rule.experts ? keys[i * kWarp + lane] : 0;
  int own = 0;
#pragma unroll 1
  for (int place = 0; place < rule.top_k; ++place) {
    int expert = rule.experts;
    if (rule.experts > kHeld * kWarp) {
      expert = take_best(keys, rule.experts, lane);
    } else {
      uint32_t best = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) best = max(best, held[i]);
      best = __reduce_max_sync(kAllLanes, best);
#pragma unroll
      for (int i = kHeld - 1; i >= 0; --i) expert = held[i] == best ? i * kWarp + lane : expert;
      expert = __reduce_min_sync(kAllLanes, expert);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) held[i] = i * kWarp + lane == expert ? 0 : held[i];
    }
    if (place == lane) own = expert;
  }
  return own;
}

// Writes a token's choices and weights, and returns as take_choices() does.
NYBBLE_DEVICE int choose(const RouteArgs& args, int token, uint32_t* keys, int lane) {
  const RoutingRule& rule = args.rule;
  const float* logits = args.logits.row<float>(token);
  const bool softmax = rule.scoring == Scoring::kSoftmax;
  const float shared_logit = rule.shared == SharedExpert::kGated ? logits[rule.experts] : INFINITY;
  float highest = -INFINITY;
#pragma unroll 1
  for (int first = lane; first < rule.experts; first += kHeld * kWarp) {
    float values[kHeld];
    float biases[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int expert = min(first + i * kWarp, rule.experts - 1);
      values[i] = logits[expert];
      biases[i] = args.choice_bias != nullptr ? __ldg(args.choice_bias + expert) : 0;
    }
#pragma unroll
    for (int i = 0; i < kHeld && first + i * kWarp < rule.experts; ++i) {
      highest = fmaxf(highest, values[i]);
      keys[first + i * kWarp] = choice_key((softmax ? values[i] : 1 / (1 + expf(-values[i]))) + biases[i]);
    }
  }
  highest = reduce_lanes(highest, kWarp, Larger());
  __syncwarp();
  if (rule.kept_groups < rule.groups) drop_worse_groups(rule, keys, lane);
  int own = take_choices(rule, keys, lane);
  const float score = lane >= rule.top_k ? 0 : (softmax ? expf(logits[own] - highest) : 1 / (1 + expf(-logits[own])));
  float total = score;
  if (softmax && !rule.renormalizes) {
    total = 0;
    for (int expert = lane; expert < rule.experts; expert += kWarp) total += expf(logits[expert] - highest);
  }
  total = softmax || rule.renormalizes ? reduce_lanes(total, kWarp, Add()) + 1e-20F : 1;
  if (lane >= rule.top_k) own = rule.experts;
  if (lane < rule.places()) {
    args.routes.choices[token * rule.places() + lane] = own;
    args.routes.weights[token * rule.places() + lane] =
        lane < rule.top_k ? score / total * rule.factor : 1 / (1 + expf(-shared_logit));
  }
  return own;
}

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
  const int expert = token < args.tokens ? choose(args, token, keys + warp * args.rule.experts, lane) : 0;
  if (args.tokens == 1) {
    // One token's experts all differ.
    if (threadIdx.x >= args.rule.places()) return;
    args.routes.pairs[lane] = lane;
    args.routes.tiles[lane] = {expert, lane, 1};
    return;
  }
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
