#pragma once

// How one warp chooses a token's experts from its logits, and how the pairs are then sorted into tiles. routing.cu does
// so for a step's tokens, and fused_router.cu for a few whose logits it has just made.
//
// Every expert has a place for each token among the sorted pairs, so a pair finds its own by counting alone. The order
// within an expert, and that of the tiles, depend on timing, but no row of a GEMM depends on its place.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/routing_launches.h"

namespace nybble::cuda {

inline constexpr int kHeldLogits = 8;  // that a lane loads at once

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

// Lane p returns the expert in place p. Up to kHeldLogits keys a lane stay in registers.
NYBBLE_DEVICE int take_choices(const RoutingRule& rule, uint32_t* keys, int lane) {
  uint32_t held[kHeldLogits];
#pragma unroll
  for (int i = 0; i < kHeldLogits; ++i) held[i] = i * kWarp + lane < rule.experts ? keys[i * kWarp + lane] : 0;
  int own = 0;
#pragma unroll 1
  for (int place = 0; place < rule.top_k; ++place) {
    int expert = rule.experts;
    if (rule.experts > kHeldLogits * kWarp) {
      expert = take_best(keys, rule.experts, lane);
    } else {
      uint32_t best = 0;
#pragma unroll
      for (int i = 0; i < kHeldLogits; ++i) best = max(best, held[i]);
      best = __reduce_max_sync(kAllLanes, best);
#pragma unroll
      for (int i = kHeldLogits - 1; i >= 0; --i) expert = held[i] == best ? i * kWarp + lane : expert;
      expert = __reduce_min_sync(kAllLanes, expert);
#pragma unroll
      for (int i = 0; i < kHeldLogits; ++i) held[i] = i * kWarp + lane == expert ? 0 : held[i];
    }
    if (place == lane) own = expert;
  }
  return own;
}

// Writes a token's choices and weights, and returns as take_choices() does.
NYBBLE_DEVICE int choose(const RouteArgs& args, int token, const float* logits, uint32_t* keys, int lane) {
  const RoutingRule& rule = args.rule;
  const bool softmax = rule.scoring == Scoring::kSoftmax;
  const float shared_logit = rule.shared == SharedExpert::kGated ? logits[rule.experts] : INFINITY;
  float highest = -INFINITY;
#pragma unroll 1
  for (int first = lane; first < rule.experts; first += kHeldLogits * kWarp) {
    float values[kHeldLogits];
    float biases[kHeldLogits];
#pragma unroll
    for (int i = 0; i < kHeldLogits; ++i) {
      const int expert = min(first + i * kWarp, rule.experts - 1);
      values[i] = logits[expert];
      biases[i] = args.choice_bias != nullptr ? __ldg(args.choice_bias + expert) : 0;
    }
#pragma unroll
    for (int i = 0; i < kHeldLogits && first + i * kWarp < rule.experts; ++i) {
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

// A single token's experts all differ, so each pair is a tile.
NYBBLE_DEVICE void route_single_token(const RouteArgs& args, const float* logits, uint32_t* keys, int lane) {
  const int expert = choose(args, 0, logits, keys, lane);
  if (lane >= args.rule.places()) return;
  args.routes.pairs[lane] = lane;
  args.routes.tiles[lane] = {expert, lane, 1};
}

// How many pairs each expert has so far.
struct PairCounts {
  NYBBLE_DEVICE int* of(int expert) const { return counts + expert * stride; }

  int* counts;
  int stride = 1;
};

NYBBLE_DEVICE void route_token(const RouteArgs& args, int token, const float* logits, uint32_t* keys,
                               const PairCounts& counts, int lane) {
  const int expert = choose(args, token, logits, keys, lane);
  if (lane < args.rule.places())
    args.routes.pairs[expert * args.tokens + atomicAdd(counts.of(expert), 1)] = token * args.rule.places() + lane;
}

// One whole block calls this, once all pairs are counted. It leaves the counts at zero, as `used_tiles` must start.
NYBBLE_DEVICE void cut_tiles(const RouteArgs& args, const PairCounts& counts, int& used_tiles) {
  const DeviceRoutes& routes = args.routes;
  for (int expert = threadIdx.x; expert < args.rule.members(); expert += blockDim.x) {
    const int count = atomicExch(counts.of(expert), 0);
    if (count == 0) continue;
    int tile = atomicAdd(&used_tiles, count <= routes.tile_rows ? 1 : ceil_div(count, routes.tile_rows));
#pragma unroll 1
    for (int done = 0; done < count; done += routes.tile_rows)
      routes.tiles[tile++] = {expert, expert * args.tokens + done, min(routes.tile_rows, count - done)};
  }
  __syncthreads();
#pragma unroll 1
  for (int tile = used_tiles + threadIdx.x; tile < routes.max_tiles; tile += blockDim.x) routes.tiles[tile] = {};
}

}  // namespace nybble::cuda
