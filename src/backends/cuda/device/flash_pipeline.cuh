#pragma once

// The inner loop of attention on Hopper, after FlashAttention-3. The paged kernel and MLA's expanded form both run it.
//
// A warpgroup has 64 queries, and takes keys a run at a time. It issues the scores of one run together with the values
// of the run before, so that its softmax runs beside the latter. Warpgroups also take turns at issuing, so that the
// tensor cores work for one while the others exponentiate. Queries, keys and values are in shared memory as panels of
// [row][64 channels], swizzled.

#include "backends/cuda/device/ring.cuh"
#include "backends/cuda/device/warpgroup_softmax.cuh"
#include "backends/cuda/device/wgmma.cuh"

namespace nybble::cuda {

// A filled stage of a ring.
struct TakenStage {
  template <typename Shape>
  explicit NYBBLE_DEVICE TakenStage(RingCursor<Shape>& ring) : data(ring.data()), emptied(ring.emptied()) {
    ring.wait_until_filled();
    ring.advance();
  }
  NYBBLE_DEVICE void release() const {
    if (threadIdx.x % kWarp == 0) arrive(emptied);
  }

  uint32_t data;
  uint32_t emptied;
};

// `Shape` has kKeys in a run, kKeyChannels and kQueryPanelBytes.
template <typename Shape>
NYBBLE_DEVICE void issue_scores(float4 (&scores)[Shape::kKeys / 8], uint32_t queries, const TakenStage& keys) {
  const uint64_t a = swizzled_rows(queries);
  const uint64_t b = swizzled_rows(keys.data);
  wgmma_fence();
  multiply_shared_async<Sums::kAnew>(scores, a, b);
#pragma unroll
  for (int i = 1; i < Shape::kKeyChannels / 16; ++i) {
    multiply_shared_async(scores, a + (i / 4 * Shape::kQueryPanelBytes / 16 + i % 4 * 2),
                          b + (i / 4 * Shape::kKeys * 8 + i % 4 * 2));
  }
  wgmma_commit();
}

template <int kEights, int kSteps>
NYBBLE_DEVICE void issue_values(float4 (&sums)[kEights], const uint4 (&weights)[kSteps], const TakenStage& values) {
  constexpr int kPanelBytes = 128 * 16 * kSteps;
  constexpr int kPart = std::min(kEights, 16);
  const uint64_t b = swizzled_rows(values.data, kPanelBytes);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kSteps * kEights / kPart; ++i) {
    multiply_add_async<Element::kBF16, Sums::kKept, /*kTransposed=*/true>(
        reinterpret_cast<float4(&)[kPart]>(sums[i / kSteps * kPart]), weights[i % kSteps],
        b + (i / kSteps * 2 * kPanelBytes / 16 + i % kSteps * 128));
  }
  wgmma_commit();
}

template <int kEights>
NYBBLE_DEVICE float2 weigh_run(float4 (&scores)[kEights], const TakenStage& keys, const auto& weigh) {
  pin(scores);
  keys.release();
  const float2 shrink = weigh(scores);
  pin(scores);
  return shrink;
}

template <int kEights>
NYBBLE_DEVICE void ready_values(auto& state, const float4 (&scores)[kEights], float2 shrink,
                                uint4 (&weights)[kEights / 2]) {
  make_operand(state, scores, shrink, weights);
  pin(weights);
  pin(state.sums);
}

template <int kSteps>
NYBBLE_DEVICE void finish_values(auto& state, uint4 (&weights)[kSteps], const TakenStage& values) {
  wgmma_wait<0>();
  pin(state.sums);
  pin(weights);
  values.release();
}

// Takes runs while `next_run()` finds one. `weigh` hides a run's unseen keys, and returns exponentiate()'s factors.
// The keys of a run are taken before the values of the one before it; both rings may be the same one.
template <typename Shape>
NYBBLE_DEVICE void attend_runs(auto& state, uint32_t queries, auto& key_ring, auto& value_ring, const auto& turns,
                               const auto& next_run, const auto& weigh) {
  float4 scores[Shape::kKeys / 8];
  uint4 weights[Shape::kKeys / 16];
  if (!next_run()) return;
  const TakenStage first_keys(key_ring);
  turns.wait();
  issue_scores<Shape>(scores, queries, first_keys);
  turns.pass();
  wgmma_wait<0>();
  ready_values(state, scores, weigh_run(scores, first_keys, weigh), weights);
#pragma unroll 1
  while (next_run()) {
    const TakenStage keys(key_ring);
    turns.wait();
    issue_scores<Shape>(scores, queries, keys);
    const auto values_place = value_ring;
    const TakenStage values(value_ring);
    issue_values(state.sums, weights, values);
    turns.pass();
    wgmma_wait<1>();
    const float2 shrink = weigh_run(scores, keys, weigh);
    // This returns at once. Without a branch here, ptxas 13.0 moves the wait for the values ahead of the softmax.
    values_place.wait_until_filled();
    finish_values(state, weights, values);
    ready_values(state, scores, shrink, weights);
  }
  const TakenStage last_values(value_ring);
  issue_values(state.sums, weights, last_values);
  finish_values(state, weights, last_values);
}

}  // namespace nybble::cuda
