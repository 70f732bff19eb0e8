#pragma once

// A step of the online softmax on the scores that wgmma leaves in a lane: two queries, by eight keys at a time. The
// wgmma kernels for attention and MLA share it.

#include <climits>

#include "backends/cuda/device/attention_warp.cuh"

namespace nybble::cuda {

// The lane's scores start at `first_key`.
template <int kEights>
NYBBLE_DEVICE void hide_keys(const AttentionArgs& args, float4 (&scores)[kEights], const int (&positions)[2],
                             int first_key, int open_keys = INT_MIN) {
  const Range seen[2] = {
      {args.shape.first_visible(positions[0]) - first_key, max(positions[0] + 1, open_keys) - first_key},
      {args.shape.first_visible(positions[1]) - first_key, max(positions[1] + 1, open_keys) - first_key}};
  const auto shown = [&](float score, int key, int query) {
    return key >= seen[query].begin && key < seen[query].end ? score : -INFINITY;
  };
#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    const float4& own = scores[i];
    scores[i] = {shown(own.x, 8 * i, 0), shown(own.y, 8 * i + 1, 0), shown(own.z, 8 * i, 1),
                 shown(own.w, 8 * i + 1, 1)};
  }
}

// `scale` is positive.
template <int kEights>
NYBBLE_DEVICE float2 highest_scores(const float4 (&scores)[kEights], float scale) {
  float2 top = {-INFINITY, -INFINITY};
#pragma unroll
  for (const float4& score : scores)
    top = {fmaxf(top.x, fmaxf(score.x, score.y)), fmaxf(top.y, fmaxf(score.z, score.w))};
  return {__fmul_rn(reduce_lanes(top.x, 4, Larger()), scale), __fmul_rn(reduce_lanes(top.y, 4, Larger()), scale)};
}

// Turns scores into weights, in place, and returns the factors that the earlier sums now need. A query for which the
// keys are not `kept` keeps its bits.
template <typename State, int kEights>
NYBBLE_DEVICE float2 exponentiate(State& state, float4 (&scores)[kEights], float scale, float2 highest,
                                  const bool (&kept)[2]) {
  float top[2] = {highest.x, highest.y};
  float shrink[2];
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    top[query] = fmaxf(state.highest[query], kept[query] ? top[query] : kNoScore);
    shrink[query] = fast_exp2(state.highest[query] - top[query]);
    state.highest[query] = top[query];
    state.total[query] = __fmul_rn(state.total[query], shrink[query]);
    if (!kept[query]) top[query] = INFINITY;
  }
  const auto weigh = [&](int query, float& even, float& odd) {
    even = fast_exp2(fmaf(even, scale, -top[query]));
    odd = fast_exp2(fmaf(odd, scale, -top[query]));
    state.total[query] += even + odd;
  };
#pragma unroll
  for (float4& score : scores) {
    weigh(0, score.x, score.y);
    weigh(1, score.z, score.w);
  }
  return {shrink[0], shrink[1]};
}

// Makes operand A of the values' GEMM, and readies the sums for it. Far into a context the highest scores seldom move.
template <typename State, int kEights>
NYBBLE_DEVICE void make_operand(State& state, const float4 (&weights)[kEights], float2 shrink,
                                uint4 (&operand)[kEights / 2]) {
#pragma unroll
  for (int i = 0; i < kEights / 2; ++i) {
    const float4& a = weights[2 * i];
    const float4& b = weights[2 * i + 1];
    operand[i] = {make_pair(a.x, a.y), make_pair(a.z, a.w), make_pair(b.x, b.y), make_pair(b.z, b.w)};
  }
  if (!__any_sync(kAllLanes, shrink.x != 1 || shrink.y != 1)) return;
#pragma unroll
  for (float4& sum : state.sums) sum = {sum.x * shrink.x, sum.y * shrink.x, sum.z * shrink.y, sum.w * shrink.y};
}

}  // namespace nybble::cuda
