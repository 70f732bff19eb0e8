#pragma once

// FlashAttention's inner loop for one warp, on mma: scores for 16 queries against a KV page in shared memory, the
// online softmax, and the sum of values. It also merges the partial results of split-KV decoding. The paged, wide-head
// and MLA kernels are built from it.

#include "backends/cuda/device/kv_cache.cuh"

namespace nybble::cuda {

inline constexpr float kNoScore = -1e30F;
inline constexpr float kLog2E = 1.44269504F;

NYBBLE_DEVICE float fast_exp2(float power) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
  return value;
}

// Merges two partial softmax results: rescales each to the larger of their maxima, and adds them.
class Merger {
 public:
  NYBBLE_DEVICE Merger(float earlier, float later)
      : highest(fmaxf(earlier, later)),
        of_earlier_(fast_exp2(earlier - highest)),
        of_later_(fast_exp2(later - highest)) {}

  NYBBLE_DEVICE float operator()(float earlier, float later) const {
    return fmaf(later, of_later_, __fmul_rn(earlier, of_earlier_));
  }

  float highest;

 private:
  float of_earlier_;
  float of_later_;
};

// An attention sink joins the softmax's denominator once, at the very end.
NYBBLE_DEVICE float with_sink(const AttentionArgs& args, int head, float highest, float total) {
  return args.sinks == nullptr ? total : total + fast_exp2(fmaf(__ldg(args.sinks + head), kLog2E, -highest));
}

// The odd bytes of a word of E4M3 as a pair of bf16, exactly. sm_80 has no instruction for this.
NYBBLE_DEVICE uint32_t widen_odd_bytes(uint32_t codes) {
  constexpr uint32_t kRebias = 0x7B807B80;  // 2^120
  const uint32_t pair = multiply_pairs(mask_or(codes, 0x80008000, (codes >> 4) & 0x07F007F0), kRebias);
  // The code of NaN has become 480. It alone overflows here, and infinity times zero is NaN again.
  constexpr uint32_t kOverflow = 0x7B0C7B0C;  // 2^128 / 468
  return as_bits(__hfma2(as_pair(multiply_pairs(pair, kOverflow)), as_pair(0), as_pair(pair)));
}
NYBBLE_DEVICE uint32_t widen_even_bytes(uint32_t codes) { return widen_odd_bytes(codes << 8); }

// 16 channels of the cache, to bf16 in their plain order.
NYBBLE_DEVICE void widen_chunk(const uint4& codes, uint4* to) {
  to[0] = {widen_even_bytes(codes.x), widen_even_bytes(codes.y), widen_even_bytes(codes.z), widen_even_bytes(codes.w)};
  to[1] = {widen_odd_bytes(codes.x), widen_odd_bytes(codes.y), widen_odd_bytes(codes.z), widen_odd_bytes(codes.w)};
}

// A page of one KV head in shared memory: swizzled rows, first the keys and then the values.
template <typename Stored, int kChannels>
struct SharedPage {
  static constexpr int kRowBytes = sizeof(Stored) * kChannels;
  static constexpr int kBytes = 2 * kPageTokens * kRowBytes;

  // Tokens from `valid` on become zeros: they may hold NaN, which a weight of zero would not cancel.
  template <int kThreads>
  static NYBBLE_DEVICE void fetch(const Stored* page, int valid, int thread, uint32_t to) {
    constexpr int kChunks = kRowBytes / 16;
    constexpr int kRowsAtOnce = kThreads / kChunks;
    // The swizzle repeats after eight rows.
    constexpr int kBand = std::max(8, kRowsAtOnce);
#pragma unroll 1
    for (int band = 0; band < kPageTokens; band += kBand) {
#pragma unroll
      for (int i = 0; i < 2 * kBand; i += kRowsAtOnce) {
        const int token = i % kBand + thread / kChunks;
        const int before = i / kBand * kPageTokens + band;
        copy_async(to + before * kRowBytes + swizzled<kRowBytes>(token, thread % kChunks),
                   page + ((before + i % kBand) * kChunks + thread) * kChunkChannels<Stored>,
                   band + token < valid ? 16 : 0);
      }
    }
  }
};

// A warp's online softmax for 16 queries, a page at a time. Lane 4g + t holds queries g and g + 8, which index 0 and 1
// below. A page that a query cannot see leaves its bits as they were.
template <typename Stored, int kChannels>
struct AttentionWarp {
  static constexpr int kRowBytes = SharedPage<Stored, kChannels>::kRowBytes;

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
    score(page, products, lane);
    weigh(page + kPageTokens * kRowBytes, products, score_scale, visible, lane);
  }

  NYBBLE_DEVICE void score(uint32_t page, float4 (&products)[kPageTokens / 8], int lane) const {
#pragma unroll
    for (int i = 0; i < kRowBytes / 64; ++i) {
#pragma unroll
      for (int j = 0; j < kPageTokens / 8; ++j) {
        const uint4 keys = load_matrices(page + swizzled<kRowBytes>(8 * j + lane % 8, 4 * i + lane / 8));
        if constexpr (kIsFp8<Stored>) {
          const uint32_t chunks[4] = {keys.x, keys.y, keys.z, keys.w};
#pragma unroll
          for (int k = 0; k < 4; ++k)
            multiply_add(products[j], queries[4 * i + k], widen_even_bytes(chunks[k]), widen_odd_bytes(chunks[k]));
        } else {
          multiply_add(products[j], queries[2 * i], keys.x, keys.y);
          multiply_add(products[j], queries[2 * i + 1], keys.z, keys.w);
        }
      }
    }
  }

  NYBBLE_DEVICE void weigh(uint32_t page, const float4 (&products)[kPageTokens / 8], float score_scale,
                           const Range (&visible)[2], int lane) {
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
            key >= visible[query].begin && key < visible[query].end ? score * (score_scale * kLog2E) : -INFINITY;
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
      for (int i = 0; i < kRowBytes / 32; ++i) {
        const uint4 values =
            load_matrices_transposed(page + swizzled<kRowBytes>(16 * j + lane % 16, 2 * i + lane / 16));
        if constexpr (kIsFp8<Stored>) {
          multiply_add(sums[4 * i], operand, widen_even_bytes(values.x), widen_even_bytes(values.y));
          multiply_add(sums[4 * i + 1], operand, widen_odd_bytes(values.x), widen_odd_bytes(values.y));
          multiply_add(sums[4 * i + 2], operand, widen_even_bytes(values.z), widen_even_bytes(values.w));
          multiply_add(sums[4 * i + 3], operand, widen_odd_bytes(values.z), widen_odd_bytes(values.w));
        } else {
          multiply_add(sums[2 * i], operand, values.x, values.y);
          multiply_add(sums[2 * i + 1], operand, values.z, values.w);
        }
      }
    }
  }

  // The whole warp calls these, and the lanes whose query is `wanted` write. The warp's channels start at `first`.
  NYBBLE_DEVICE void write(const AttentionArgs& args, int query, bool wanted, int row, int head, int first,
                           int lane) const {
    const float whole = whole_total(query);
    if (!wanted) return;
    const float inverse = args.kv_scales.value / with_sink(args, head, highest[query], whole);
    uint16_t* output = args.output.row<uint16_t>(row) + head * args.shape.head_dim;
#pragma unroll
    for (int i = 0; i < kChannels / 8; ++i) {
      const int channel = first + 8 * i + lane % 4 * 2;
      const float2 pair = sum_pair(query, i);
      if (channel < args.shape.head_dim)
        *reinterpret_cast<uint32_t*>(output + channel) = make_pair(pair.x * inverse, pair.y * inverse);
    }
  }

  NYBBLE_DEVICE void write_partial(int query, bool wanted, float* part, int first, int channels, int lane) const {
    const float whole = whole_total(query);
    if (!wanted) return;
    if (first == 0 && lane % 4 == 0) *reinterpret_cast<float2*>(part + channels) = {highest[query], whole};
#pragma unroll
    for (int i = 0; i < kChannels / 8; ++i)
      *reinterpret_cast<float2*>(part + first + 8 * i + lane % 4 * 2) = sum_pair(query, i);
  }

  NYBBLE_DEVICE float whole_total(int query) const { return reduce_lanes(total[query], 4, Add()); }

  // Channels 8i + 2t and 8i + 2t + 1.
  NYBBLE_DEVICE float2 sum_pair(int query, int i) const {
    return query == 0 ? float2{sums[i].x, sums[i].y} : float2{sums[i].z, sums[i].w};
  }
};

// A partial result is, for each head, its unnormalised sums, and then the highest score and the total weight.
struct Partial {
  float4 sums = {};
  float highest = kNoScore;
  float total = 0;

  Partial() = default;
  // Four channels of one head, over `count` parts in order. Parts are loaded in batches, to wait for memory once.
  NYBBLE_DEVICE Partial(const float* head, int channel, int channels, int count, int stride) {
    constexpr int kBatch = 8;
    for (int first = 0; first < count; first += kBatch) {
      float4 values[kBatch];
      float2 scores[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* part = head + min(first + i, count - 1) * stride;
        values[i] = *reinterpret_cast<const float4*>(part + channel);
        scores[i] = *reinterpret_cast<const float2*>(part + channels);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < count) add(values[i], scores[i].x, scores[i].y);
      }
    }
  }

  NYBBLE_DEVICE void add(const float4& more, float its_highest, float its_total) {
    const Merger merge(highest, its_highest);
    sums = {merge(sums.x, more.x), merge(sums.y, more.y), merge(sums.z, more.z), merge(sums.w, more.w)};
    total = merge(total, its_total);
    highest = merge.highest;
  }

  NYBBLE_DEVICE void write(const AttentionArgs& args, int row, int head, int channel) const {
    const float inverse = args.kv_scales.value / with_sink(args, head, highest, total);
    auto* output = reinterpret_cast<uint32_t*>(args.output.row<uint16_t>(row) + head * args.shape.head_dim + channel);
    if (channel < args.shape.head_dim) output[0] = make_pair(sums.x * inverse, sums.y * inverse);
    if (channel + 2 < args.shape.head_dim) output[1] = make_pair(sums.z * inverse, sums.w * inverse);
  }
};

}  // namespace nybble::cuda
