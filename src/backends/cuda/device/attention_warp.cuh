#pragma once

#include "backends/cuda/device/kv_cache.cuh"

namespace nybble::cuda {

// A page of one KV head in shared memory: swizzled rows, first the keys and then the values.
template <int kChannels>
struct SharedPage {
  static constexpr int kRowBytes = 2 * kChannels;
  static constexpr int kBytes = 2 * kPageTokens * kRowBytes;

  // Tokens from `valid` on become zeros: they may hold NaN, which a weight of zero would not cancel.
  template <int kThreads>
  static NYBBLE_DEVICE void fetch(const uint16_t* page, int valid, int thread, uint32_t to) {
    constexpr int kChunks = kChannels / 8;
#pragma unroll
    for (int first = 0; first < 2 * kPageTokens * kChunks; first += kThreads) {
      const int row = (first + thread) / kChunks;
      copy_async(to + swizzled<kRowBytes>(row, thread % kChunks), page + (first + thread) * 8,
                 row % kPageTokens < valid ? 16 : 0);
    }
  }
};

// A warp's online softmax for 16 queries, a page at a time. Lane 4g + t holds queries g and g + 8, which index 0 and 1
// below. A page that a query cannot see leaves its bits as they were.
template <int kChannels>
struct AttentionWarp {
  static constexpr int kRowBytes = SharedPage<kChannels>::kRowBytes;
  static constexpr float kNoScore = -1e30F;

  uint4 queries[kChannels / 16];
  float4 sums[kChannels / 8] = {};
  float highest[2] = {kNoScore, kNoScore};  // in powers of two
  float total[2] = {};                      // over the lane's own columns

  NYBBLE_DEVICE void load_queries(const uint16_t* upper, const uint16_t* lower, int lane) {
    const auto pair = [&](const uint16_t* query, int channel) {
      return *reinterpret_cast<const uint32_t*>(query + channel + lane % 4 * 2);
    };
#pragma unroll
    for (int i = 0; i < kChannels / 16; ++i)
      queries[i] = {pair(upper, 16 * i), pair(lower, 16 * i), pair(upper, 16 * i + 8), pair(lower, 16 * i + 8)};
  }

  // `visible` counts keys from the start of the page.
  NYBBLE_DEVICE void attend(uint32_t page, float score_scale, const Range (&visible)[2], int lane) {
    float4 products[kPageTokens / 8] = {};
#pragma unroll
    for (int i = 0; i < kChannels / 32; ++i) {
#pragma unroll
      for (int j = 0; j < kPageTokens / 8; ++j) {
        const uint4 keys = load_matrices(page + swizzled<kRowBytes>(8 * j + lane % 8, 4 * i + lane / 8));
        multiply_add(products[j], queries[2 * i], keys.x, keys.y);
        multiply_add(products[j], queries[2 * i + 1], keys.z, keys.w);
      }
    }

    uint32_t weights[2][kPageTokens / 8];
    float shrink[2];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      float scores[kPageTokens / 4];
      float top = highest[query];
#pragma unroll
      for (int j = 0; j < kPageTokens / 4; ++j) {
        const float4& product = products[j / 2];
        const float score = query == 0 ? (j % 2 ? product.y : product.x) : (j % 2 ? product.w : product.z);
        const int key = j / 2 * 8 + lane % 4 * 2 + j % 2;
        scores[j] =
            key >= visible[query].begin && key < visible[query].end ? score * (score_scale * 1.44269504F) : -INFINITY;
        top = fmaxf(top, scores[j]);
      }
      top = reduce_lanes(top, 4, Larger());
      shrink[query] = exp2f(highest[query] - top);
      highest[query] = top;
      total[query] *= shrink[query];
#pragma unroll
      for (int j = 0; j < kPageTokens / 8; ++j) {
        const float low = exp2f(scores[2 * j] - top);
        const float high = exp2f(scores[2 * j + 1] - top);
        total[query] += low + high;
        weights[query][j] = make_pair(low, high);
      }
    }

#pragma unroll
    for (float4& sum : sums) sum = {sum.x * shrink[0], sum.y * shrink[0], sum.z * shrink[1], sum.w * shrink[1]};
#pragma unroll
    for (int j = 0; j < kPageTokens / 16; ++j) {
      const uint4 operand = {weights[0][2 * j], weights[1][2 * j], weights[0][2 * j + 1], weights[1][2 * j + 1]};
#pragma unroll
      for (int i = 0; i < kChannels / 16; ++i) {
        const uint4 values =
            load_matrices_transposed(page + swizzled<kRowBytes>(kPageTokens + 16 * j + lane % 16, 2 * i + lane / 16));
        multiply_add(sums[2 * i], operand, values.x, values.y);
        multiply_add(sums[2 * i + 1], operand, values.z, values.w);
      }
    }
  }

  NYBBLE_DEVICE float whole_total(int query) const { return reduce_lanes(total[query], 4, Add()); }

  // Channels 8i + 2t and 8i + 2t + 1.
  NYBBLE_DEVICE float2 sum_pair(int query, int i) const {
    return query == 0 ? float2{sums[i].x, sums[i].y} : float2{sums[i].z, sums[i].w};
  }
};

}  // namespace nybble::cuda
