#pragma once

// Attention of 64 queries over runs of 64 latents on Hopper's wgmma, each latent being both a key and its value.
//
// Queries and runs lie in shared memory as panels of [row][64 channels] in swizzled rows, which one warpgroup fills.
// The sums need the registers of both others, so each scores half of a run's keys, and then weighs its own channels of
// all. Threads at the same place in the two have the same queries, and trade their highest scores and their weights.

#include "backends/cuda/device/ring.cuh"
#include "backends/cuda/device/warpgroup_softmax.cuh"
#include "backends/cuda/device/wgmma.cuh"

namespace nybble::cuda::latent {

inline constexpr int kRows = 64;  // queries of a block, or keys of a run
inline constexpr int kOwnKeys = kRows / 2;
inline constexpr int kPanelBytes = 128 * kRows;

template <int kChannels>
struct Ring {
  static constexpr int kPanels = kChannels / kLatentSlice;
  static constexpr int kStages = 2;
  static constexpr int kStageBytes = kPanels * kPanelBytes;
  static constexpr int kQueriesAt = kStages * kStageBytes;
  static constexpr int kWeightsAt = kQueriesAt + kStageBytes;  // [16 keys][thread of a warpgroup]
  static constexpr int kTradedAt = kWeightsAt + kRows / 16 * kWarpgroup * sizeof(uint4);
  static constexpr int kBarriersAt = kTradedAt + 2 * kWarpgroup * sizeof(float2);
  static constexpr int kBytes = kBarriersAt + 16 * kStages;

  // Of the panels that one of the two warpgroups weighs.
  static constexpr int first_panel(int half) { return std::min(half * ceil_div(kPanels, 2), kPanels); }
  static constexpr int own_panels(int half) { return first_panel(half + 1) - first_panel(half); }
};

// As eight threads. A row that does not exist becomes zeros: it may hold NaN, which a weight of zero would not cancel.
template <typename Shape>
NYBBLE_DEVICE void copy_row(uint32_t panels, int row, const uint16_t* from, bool exists) {
#pragma unroll
  for (int panel = 0; panel < Shape::kPanels; ++panel) {
    copy_async(panels + panel * kPanelBytes + swizzled<128>(row, threadIdx.x % 8),
               from + threadIdx.x % 8 * 8 + panel * kLatentSlice, exists ? 16 : 0);
  }
}

// Waits for the warp at the same place in the other warpgroup. It uses the named barriers from 1 to 4.
NYBBLE_DEVICE void meet_partner(int thread) { asm volatile("bar.sync %0, 64;" ::"r"(1 + thread / kWarp) : "memory"); }

// The partners must meet between two trades.
template <typename Shape>
NYBBLE_DEVICE float2 trade(uint8_t* shared, int half, int thread, float2 own) {
  auto* traded = reinterpret_cast<float2*>(shared + Shape::kTradedAt) + thread;
  traded[half * kWarpgroup] = own;
  meet_partner(thread);
  return traded[(1 - half) * kWarpgroup];
}

template <int kOwnPanels>
NYBBLE_DEVICE void add_values(float4 (&sums)[8 * kOwnPanels], const uint4& weights, uint32_t values) {
  const auto add = [&](auto& part, int panel) {
    multiply_add_async<Element::kBF16, Sums::kKept, /*kTransposed=*/true>(
        part, weights, swizzled_rows(values, kPanelBytes) + panel * kPanelBytes / 16);
  };
#pragma unroll
  for (int panel = 0; panel + 1 < kOwnPanels; panel += 2) add(reinterpret_cast<float4(&)[16]>(sums[8 * panel]), panel);
  if constexpr (kOwnPanels % 2 != 0) add(reinterpret_cast<float4(&)[8]>(sums[8 * (kOwnPanels - 1)]), kOwnPanels - 1);
}

// Takes the ring's stage, which is filled, and gives it back. `hide` gets the scores of the warpgroup's keys.
template <int kHalf, typename Shape>
NYBBLE_DEVICE void attend_run(auto& state, uint8_t* shared, const RingCursor<Shape>& ring, int thread, float scale,
                              const auto& hide) {
  constexpr int kFirstPanel = Shape::first_panel(kHalf);
  constexpr int kOwnPanels = Shape::own_panels(kHalf);
  // Without the shuffle, ptxas works out all descriptors of the queries before the loop, and spills them.
  const uint64_t query_rows = swizzled_rows(__shfl_sync(kAllLanes, ring.base, 0) + Shape::kQueriesAt);
  const uint64_t key_rows = swizzled_rows(ring.data() + kHalf * kOwnKeys * 128);
  float4 scores[kOwnKeys / 8];
  fence_for_async_units();  // shows wgmma what cp.async wrote
  wgmma_fence();
  multiply_shared_async<Sums::kAnew>(scores, query_rows, key_rows);
#pragma unroll
  for (int i = 1; i < 4 * Shape::kPanels; ++i) {
    const int offset = i / 4 * kPanelBytes / 16 + i % 4 * 2;
    multiply_shared_async(scores, query_rows + offset, key_rows + offset);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(scores);

  hide(scores);
  const float2 own_top = highest_scores(scores, scale);
  const float2 other_top = trade<Shape>(shared, kHalf, thread, own_top);
  uint4 weights[kRows / 16];
  auto& own_weights = reinterpret_cast<uint4(&)[kOwnKeys / 16]>(weights[kHalf * kOwnKeys / 16]);
  const float2 top = {fmaxf(own_top.x, other_top.x), fmaxf(own_top.y, other_top.y)};
  make_operand(state, scores, exponentiate(state, scores, scale, top, {true, true}), own_weights);
  auto* all_weights = reinterpret_cast<uint4*>(shared + Shape::kWeightsAt) + thread;
#pragma unroll
  for (int i = 0; i < kRows / 16; ++i) {
    if (i / (kOwnKeys / 16) == kHalf) all_weights[i * kWarpgroup] = weights[i];
  }
  meet_partner(thread);
#pragma unroll
  for (int i = 0; i < kRows / 16; ++i) {
    if (i / (kOwnKeys / 16) != kHalf) weights[i] = all_weights[i * kWarpgroup];
  }

  pin(weights);
  pin(state.sums);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kRows / 16; ++i)
    add_values<kOwnPanels>(state.sums, weights[i], ring.data() + kFirstPanel * kPanelBytes + i * 16 * 128);
  wgmma_commit();
  wgmma_wait<0>();
  pin(state.sums);
  __syncwarp();
  if (thread % kWarp == 0) arrive(ring.emptied());
}

}  // namespace nybble::cuda::latent
