// Attention over a latent cache, whose keys are too wide for one warp and are the values too. This is MLA's absorbed
// form, for decode. Each block of 16 heads reads the whole cache, and those reads bound it.
//
// A block takes 16 heads of one row, and each warp 64 of the channels: it keeps its own columns of two pages in shared
// memory. The warps add up their shares of the scores, all take the same softmax, and each weighs its own channels.
// Blocks in z split the pages, and the last to finish merges them.

#include "backends/cuda/device/attention_warp.cuh"
#include "backends/cuda/expanded_mla_layout.h"

namespace nybble::cuda {
namespace {

constexpr int kProducts = kPageTokens / 8;
template <typename Stored>
constexpr int kSliceBytes = sizeof(Stored) * kPageTokens * kLatentSlice;
template <typename Stored>
constexpr int kWarpBytes = 2 * kSliceBytes<Stored> + kProducts * kWarp * sizeof(float4);

template <typename Stored>
__global__ void __launch_bounds__(kWidestLatent / kLatentSlice * kWarp) attend_mla(const AttentionArgs args) {
  using Warp = AttentionWarp<Stored, kLatentSlice>;
  constexpr int kChunks = Warp::kRowBytes / 16;
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  wait_for_last_kernel();
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int row = row_of_block(args);
  const SequenceSpan span = span_of(args, row);
  const int position = position_of(span, row);
  const int first_head = blockIdx.y * kHeadsInTile;
  const int heads = min(kHeadsInTile, args.shape.heads - first_head);
  const int all_pages = position / kPageTokens + 1;
  const int pages_a_split = max(2, ceil_div(all_pages, static_cast<int>(gridDim.z)));
  const int splits = ceil_div(all_pages, pages_a_split);
  if (blockIdx.z >= splits || (args.expands && span.rows >= kMinExpandedRows)) return;
  const Range pages = {static_cast<int>(blockIdx.z) * pages_a_split,
                       min(all_pages, static_cast<int>(blockIdx.z + 1) * pages_a_split)};

  const auto slice_of = [&](int page) {
    return shared_address(shared) + warp * kWarpBytes<Stored> + page % 2 * kSliceBytes<Stored>;
  };
  const auto shares_of = [&](int other) {
    return reinterpret_cast<float4*>(shared + other * kWarpBytes<Stored> + 2 * kSliceBytes<Stored>) + lane;
  };
  const auto fetch = [&](int page) {
    if (page < pages.end) {
      const Stored* from =
          page_at<Stored>(args, span, page, 0) + warp * kLatentSlice + lane % kChunks * kChunkChannels<Stored>;
#pragma unroll
      for (int token = lane / kChunks; token < kPageTokens; token += kWarp / kChunks) {
        copy_async(slice_of(page) + swizzled<Warp::kRowBytes>(token, lane % kChunks), from + token * args.channels,
                   page * kPageTokens + token <= position ? 16 : 0);
      }
    }
    commit_copies();
  };
  fetch(pages.begin);
  fetch(pages.begin + 1);
  Warp state;
  state.load_queries(query_at(args, row, first_head + min(lane / 4, heads - 1)) + warp * kLatentSlice,
                     query_at(args, row, first_head + min(lane / 4 + 8, heads - 1)) + warp * kLatentSlice, lane);
  for (int page = pages.begin; page < pages.end; ++page) {
    wait_for_copies<1>();
    __syncthreads();
    float4 products[kProducts] = {};
    state.score(slice_of(page), products, lane);
#pragma unroll
    for (int j = 0; j < kProducts; ++j) {
      shares_of(warp)[j * kWarp] = products[j];
      products[j] = {};
    }
    __syncthreads();
    for (int other = 0; other < blockDim.x / kWarp; ++other) {
#pragma unroll
      for (int j = 0; j < kProducts; ++j) {
        const float4 share = shares_of(other)[j * kWarp];
        products[j] = {products[j].x + share.x, products[j].y + share.y, products[j].z + share.z,
                       products[j].w + share.w};
      }
    }
    const Range keys = {0, position + 1 - page * kPageTokens};
    state.weigh(slice_of(page), products, args.score_scale, {keys, keys}, lane);
    __syncwarp();
    fetch(page + 2);
  }

  const int unit = blockIdx.x * gridDim.y + blockIdx.y;
  const int head_floats = partial_floats(args.channels);
  float* partials = args.partials + static_cast<size_t>(unit) * gridDim.z * kHeadsInTile * head_floats;
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const int head = lane / 4 + 8 * query;
    if (splits == 1) {
      state.write(args, query, head < heads, row, first_head + head, warp * kLatentSlice, lane);
    } else {
      state.write_partial(query, head < heads, partials + (blockIdx.z * kHeadsInTile + head) * head_floats,
                          warp * kLatentSlice, args.channels, lane);
    }
  }
  if (splits == 1 || !arrives_last(args.arrivals + unit, splits)) return;
  for (int i = 4 * threadIdx.x; i < heads * args.channels; i += 4 * blockDim.x) {
    const int head = i / args.channels;
    Partial(partials + head * head_floats, i % args.channels, args.channels, splits, kHeadsInTile * head_floats)
        .write(args, row, first_head + head, i % args.channels);
  }
}

cudaError_t launch_rows(const Queue& queue, const AttentionArgs& args, int rows) {
  const int warps = args.channels / kLatentSlice;
  const int head_tiles = ceil_div(args.shape.heads, kHeadsInTile);
  const dim3 grid(rows, head_tiles, key_splits(queue, rows * head_tiles));
  if (args.shape.fp8) return launch(queue, attend_mla<uint8_t>, grid, warps * kWarp, warps * kWarpBytes<uint8_t>, args);
  return launch(queue, attend_mla<uint16_t>, grid, warps * kWarp, warps * kWarpBytes<uint16_t>, args);
}

}  // namespace

cudaError_t launch_mla(const Queue& queue, const AttentionArgs& args) {
  return launch_rows(queue, args, args.step.rows);
}

cudaError_t launch_mla_decode(const Queue& queue, const AttentionArgs& args) {
  return launch_rows(queue, args, args.step.decoding);
}

}  // namespace nybble::cuda
