// Paged attention on tensor cores: one kernel for chunks of a prompt, and one for single tokens.

#include <algorithm>

#include "backends/cuda/device/attention_warp.cuh"

namespace nybble::cuda {
namespace {

constexpr int kPrefillStages = 3;

NYBBLE_DEVICE Range visible_in_page(const AttentionArgs& args, int position, int page) {
  return {first_visible(args, position) - page * kPageTokens, position + 1 - page * kPageTokens};
}

// A block takes 64 rows of one head, 16 a warp, and streams their pages through shared memory. Pages are taken in
// order from their absolute positions, so a row's bits do not depend on how its prompt was cut.
template <int kChannels>
__global__ void __launch_bounds__(128) attend_prefill(const AttentionArgs args) {
  using Page = SharedPage<kChannels>;
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t base = shared_address(shared);
  const int lane = threadIdx.x % kWarp;
  const int head = blockIdx.x % args.shape.heads;
  const QueryTile tile = args.step.tiles[blockIdx.x / args.shape.heads];
  const SequenceSpan span = args.step.sequences[tile.sequence];
  const int kv_head = head / (args.shape.heads / args.shape.kv_heads);
  const int end = span.first_position + min(span.rows, tile.first + kQueryTileRows);
  const Range pages = {first_visible(args, span.first_position + tile.first) / kPageTokens, ceil_div(end, kPageTokens)};
  const int warp_first = tile.first + threadIdx.x / kWarp * 16;
  // Rows past the end repeat the last one, and are not written.
  const int rows[2] = {min(warp_first + lane / 4, span.rows - 1), min(warp_first + lane / 4 + 8, span.rows - 1)};
  const auto fetch = [&](int page) {
    if (page < pages.end) {
      Page::template fetch<128>(page_at(args, span, page, kv_head), end - page * kPageTokens, threadIdx.x,
                                base + page % kPrefillStages * Page::kBytes);
    }
    commit_copies();
  };

  wait_for_last_kernel();
  for (int i = 0; i < kPrefillStages - 1; ++i) fetch(pages.begin + i);
  AttentionWarp<kChannels> state;
  state.load_queries(query_at(args, span.first_row + rows[0], head), query_at(args, span.first_row + rows[1], head),
                     lane);
  for (int page = pages.begin; page < pages.end; ++page) {
    wait_for_copies<kPrefillStages - 2>();
    __syncthreads();
    fetch(page + kPrefillStages - 1);
    if (warp_first >= span.rows || page * kPageTokens >= span.first_position + warp_first + 16) continue;
    const Range visible[2] = {visible_in_page(args, span.first_position + rows[0], page),
                              visible_in_page(args, span.first_position + rows[1], page)};
    state.attend(base + page % kPrefillStages * Page::kBytes, args.score_scale, visible, lane);
  }

  let_next_kernel_start();
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const float inverse = 1 / state.whole_total(query);
    if (warp_first + lane / 4 + 8 * query >= span.rows) continue;
    uint16_t* output = args.output.row<uint16_t>(span.first_row + rows[query]) + head * args.shape.head_dim;
#pragma unroll
    for (int i = 0; i < kChannels / 8; ++i) {
      const int channel = 8 * i + lane % 4 * 2;
      const float2 pair = state.sum_pair(query, i);
      if (channel < args.shape.head_dim)
        *reinterpret_cast<uint32_t*>(output + channel) = make_pair(pair.x * inverse, pair.y * inverse);
    }
  }
}

// A partial result is, for each head, its unnormalised sums, and then the highest score and the total weight.
template <int kChannels>
struct Partial {
  static constexpr int kFloats = partial_floats(kChannels);

  float4 sums = {};
  float highest = AttentionWarp<kChannels>::kNoScore;
  float total = 0;

  // Four channels of one head, over `count` parts in order. Parts are loaded in batches, to wait for memory once.
  NYBBLE_DEVICE Partial(const float* head, int channel, int count, int stride) {
    constexpr int kBatch = 8;
    for (int first = 0; first < count; first += kBatch) {
      float4 values[kBatch];
      float2 scores[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* part = head + min(first + i, count - 1) * stride;
        values[i] = *reinterpret_cast<const float4*>(part + channel);
        scores[i] = *reinterpret_cast<const float2*>(part + kChannels);
      }
      const float before = highest;
#pragma unroll
      for (const float2& score : scores) highest = fmaxf(highest, score.x);
      const float shrink = exp2f(before - highest);
      sums = {sums.x * shrink, sums.y * shrink, sums.z * shrink, sums.w * shrink};
      total *= shrink;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < count ? exp2f(scores[i].x - highest) : 0;
        const float4& v = values[i];
        sums = {sums.x + weight * v.x, sums.y + weight * v.y, sums.z + weight * v.z, sums.w + weight * v.w};
        total += weight * scores[i].y;
      }
    }
  }
};

template <int kChannels>
constexpr int kDecodeWarps = kChannels <= 128 ? 4 : 2;

// The 16 queries of a warp are heads that share a KV head, so that it is read once. Blocks in x split the pages, and
// warps split a block's. Warps merge through shared memory; the last block to finish merges the blocks.
template <int kChannels>
__global__ void __launch_bounds__(kDecodeWarps<kChannels>* kWarp) attend_decode(const AttentionArgs args) {
  using Page = SharedPage<kChannels>;
  using Part = Partial<kChannels>;
  constexpr int kWarps = kDecodeWarps<kChannels>;
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const SequenceSpan span = args.step.sequences[args.step.decoding_sequences[blockIdx.z]];
  const int group = args.shape.heads / args.shape.kv_heads;
  const int kv_head = blockIdx.y % args.shape.kv_heads;
  const int heads_before = blockIdx.y / args.shape.kv_heads * kHeadsInTile;
  const int first_head = kv_head * group + heads_before;
  const int heads = min(kHeadsInTile, group - heads_before);

  const Range pages = {first_visible(args, span.first_position) / kPageTokens, span.first_position / kPageTokens + 1};
  const int pages_a_split = round_up(ceil_div(pages.size(), static_cast<int>(gridDim.x)), kWarps);
  const int splits = ceil_div(pages.size(), pages_a_split);
  const int first_page = pages.begin + blockIdx.x * pages_a_split + warp;
  const int end_page = min(pages.end, first_page - warp + pages_a_split);
  if (blockIdx.x >= splits) return;
  uint8_t* own = shared + warp * Page::kBytes;
  const uint16_t* next_page = first_page < end_page ? page_at(args, span, first_page, kv_head) : nullptr;
  AttentionWarp<kChannels> state;
  if (next_page == nullptr) wait_for_last_kernel();
  for (int page = first_page; page < end_page; page += kWarps) {
    // Only the last page is written in this step, so any other can be read before the wait.
    if (page == pages.end - 1) wait_for_last_kernel();
    Page::template fetch<kWarp>(next_page, span.context() - page * kPageTokens, lane, shared_address(own));
    commit_copies();
    if (page + kWarps < end_page) next_page = page_at(args, span, page + kWarps, kv_head);
    if (page == first_page) {
      wait_for_last_kernel();
      state.load_queries(query_at(args, span.first_row, first_head + min(lane / 4, heads - 1)),
                         query_at(args, span.first_row, first_head + min(lane / 4 + 8, heads - 1)), lane);
    }
    wait_for_copies<0>();
    __syncwarp();
    const Range keys = visible_in_page(args, span.first_position, page);
    state.attend(shared_address(own), args.score_scale, {keys, keys}, lane);
    __syncwarp();
  }

#pragma unroll
  for (int query = 0; query < 2; ++query) {
    float* part = reinterpret_cast<float*>(own) + (lane / 4 + 8 * query) * Part::kFloats;
    const float total = state.whole_total(query);
    if (lane / 4 + 8 * query >= heads) continue;
    if (lane % 4 == 0) *reinterpret_cast<float2*>(part + kChannels) = {state.highest[query], total};
#pragma unroll
    for (int i = 0; i < kChannels / 8; ++i)
      *reinterpret_cast<float2*>(part + 8 * i + lane % 4 * 2) = state.sum_pair(query, i);
  }
  __syncthreads();

  const int unit = blockIdx.z * gridDim.y + blockIdx.y;
  constexpr int kSplitFloats = kHeadsInTile * Part::kFloats;
  float* partials = args.partials + static_cast<size_t>(unit) * gridDim.x * kSplitFloats;
  // One loop for both merges keeps the code short, which matters in a kernel that runs each instruction once.
  const float* parts = reinterpret_cast<const float*>(shared);
  int count = kWarps;
  int stride = Page::kBytes / sizeof(float);
#pragma unroll 1
  for (bool final = splits == 1;; final = true, parts = partials, count = splits, stride = kSplitFloats) {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < heads * kChannels; i += 4 * kWarps * kWarp) {
      const int head = i / kChannels;
      const int channel = i % kChannels;
      const Part merged(parts + head * Part::kFloats, channel, count, stride);
      if (final) {
        const float inverse = __frcp_rn(merged.total);
        auto* output = reinterpret_cast<uint32_t*>(args.output.row<uint16_t>(span.first_row) +
                                                   (first_head + head) * args.shape.head_dim + channel);
        if (channel < args.shape.head_dim) output[0] = make_pair(merged.sums.x * inverse, merged.sums.y * inverse);
        if (channel + 2 < args.shape.head_dim) output[1] = make_pair(merged.sums.z * inverse, merged.sums.w * inverse);
      } else {
        float* part = partials + blockIdx.x * kSplitFloats + head * Part::kFloats;
        *reinterpret_cast<float4*>(part + channel) = merged.sums;
        if (channel == 0) *reinterpret_cast<float2*>(part + kChannels) = {merged.highest, merged.total};
      }
    }
    if (final || !arrives_last(args.arrivals + unit, splits)) return;
  }
}

template <int kChannels>
cudaError_t launch_both(const Queue& queue, const AttentionArgs& args) {
  constexpr int kPageBytes = SharedPage<kChannels>::kBytes;
  cudaError_t status = cudaSuccess;
  if (args.step.query_tiles > 0) {
    status = launch(queue, attend_prefill<kChannels>, args.step.query_tiles * args.shape.heads, 128,
                    kPrefillStages * kPageBytes, args);
  }
  if (status != cudaSuccess || args.step.decoding == 0) return status;
  const int head_tiles = args.shape.kv_heads * ceil_div(args.shape.heads / args.shape.kv_heads, kHeadsInTile);
  const int splits = std::clamp(partial_blocks(queue) / (head_tiles * args.step.decoding), 1, kMostSplits);
  return launch(queue, attend_decode<kChannels>, dim3(splits, head_tiles, args.step.decoding),
                kDecodeWarps<kChannels> * kWarp, kDecodeWarps<kChannels> * kPageBytes, args);
}

}  // namespace

cudaError_t launch_attention(const Queue& queue, const AttentionArgs& args) {
  if (args.channels == 64) return launch_both<64>(queue, args);
  return args.channels == 128 ? launch_both<128>(queue, args) : launch_both<256>(queue, args);
}

}  // namespace nybble::cuda
