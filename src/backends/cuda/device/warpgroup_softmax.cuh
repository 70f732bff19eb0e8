#pragma once

// A step of the online softmax on the scores that wgmma leaves in a lane: two queries, by eight keys at a time. The
// wgmma kernels for attention and MLA share it.

#include "backends/cuda/device/attention_warp.cuh"

namespace nybble::cuda {

// The lane's scores start at `first_key`.
template <int kEights>
NYBBLE_DEVICE void hide_keys(const AttentionArgs& args, float4 (&scores)[kEights], const int (&positions)[2],
                             int first_key) {
  const auto hide = [&](float& score, int key, int position) {
    if (key < args.shape.first_visible(position) - first_key || key > position - first_key) score = -INFINITY;
  };
#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    hide(scores[i].x, 8 * i, positions[0]);
    hide(scores[i].y, 8 * i + 1, positions[0]);
    hide(scores[i].z, 8 * i, positions[1]);
    hide(scores[i].w, 8 * i + 1, positions[1]);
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

// Makes operand A of the values' product. A query for which the keys are not `kept` keeps its bits.
template <typename State, int kEights>
NYBBLE_DEVICE void weigh_scores(State& state, const float4 (&scores)[kEights], float scale, float2 highest,
                                const bool (&kept)[2], uint4 (&weights)[kEights / 2]) {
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
  const auto weigh = [&](int query, float even, float odd) {
    const float low = fast_exp2(fmaf(even, scale, -top[query]));
    const float high = fast_exp2(fmaf(odd, scale, -top[query]));
    state.total[query] += low + high;
    return make_pair(low, high);
  };
#pragma unroll
  for (int i = 0; i < kEights / 2; ++i) {
    const float4& a = scores[2 * i];
    const float4& b = scores[2 * i + 1];
    weights[i] = {weigh(0, a.x, a.y), weigh(1, a.z, a.w), weigh(0, b.x, b.y), weigh(1, b.z, b.w)};
  }
#pragma unroll
  for (float4& sum : state.sums) sum = {sum.x * shrink[0], sum.y * shrink[0], sum.z * shrink[1], sum.w * shrink[1]};
}

}  // namespace nybble::cuda
