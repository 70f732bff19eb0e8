// Paged attention on tensor cores: one kernel for chunks of a prompt, and one for single tokens.
//
// Both run the online softmax of attention_warp.cuh over the pages of kv_cache.cuh, which cp.async brings to shared
// memory. Prefill is FlashAttention-2, with 64 queries of one head a block, and is bound by mma and the softmax. Decode
// is split-KV, with the heads of a GQA group as a warp's queries, and is bound by reading the cache. Where every
// sequence has one token, decode does their RoPE and their write to the cache too, which saves a launch.

#include "backends/cuda/device/attention_warp.cuh"
#include "backends/cuda/device/mail.cuh"
#include "backends/cuda/device/rope_chunks.cuh"

namespace nybble::cuda {
namespace {

constexpr int kPrefillStages = 3;

NYBBLE_DEVICE Range visible_in_page(const AttentionArgs& args, int position, int open_keys, int page) {
  return {args.shape.first_visible(position) - page * kPageTokens, max(position + 1, open_keys) - page * kPageTokens};
}

// A block takes 64 rows of one head, 16 a warp, and streams their pages through shared memory. Pages are taken in
// order from their absolute positions, so a row's bits do not depend on how its prompt was cut.
template <typename Stored, int kChannels>
__global__ void __launch_bounds__(128) attend_prefill(const AttentionArgs args) {
  using Page = SharedPage<Stored, kChannels>;
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t base = shared_address(shared);
  const int lane = threadIdx.x % kWarp;
  const int head = blockIdx.x % args.shape.heads;
  const QueryTile tile = args.step.tiles[blockIdx.x / args.shape.heads];
  const SequenceSpan span = args.step.sequences[tile.sequence];
  const int kv_head = head / (args.shape.heads / args.shape.kv_heads);
  const int open_keys = open_keys_of(args, span);
  const int end = max(span.first_position + min(span.rows, tile.first + kQueryTileRows), open_keys);
  const Range pages = {args.shape.first_visible(span.first_position + tile.first) / kPageTokens,
                       ceil_div(end, kPageTokens)};
  const int warp_first = tile.first + threadIdx.x / kWarp * 16;
  // Rows past the end repeat the last one, and are not written.
  const int rows[2] = {min(warp_first + lane / 4, span.rows - 1), min(warp_first + lane / 4 + 8, span.rows - 1)};
  const auto fetch = [&](int page) {
    if (page < pages.end) {
      Page::template fetch<128>(page_at<Stored>(args, span, page, kv_head), end - page * kPageTokens, threadIdx.x,
                                base + page % kPrefillStages * Page::kBytes);
    }
    commit_copies();
  };

  wait_for_last_kernel();
  for (int i = 0; i < kPrefillStages - 1; ++i) fetch(pages.begin + i);
  AttentionWarp<Stored, kChannels> state;
  state.load_queries(query_at(args, span.first_row + rows[0], head), query_at(args, span.first_row + rows[1], head),
                     lane);
  for (int page = pages.begin; page < pages.end; ++page) {
    wait_for_copies<kPrefillStages - 2>();
    __syncthreads();
    fetch(page + kPrefillStages - 1);
    if (warp_first >= span.rows || page * kPageTokens >= max(span.first_position + warp_first + 16, open_keys))
      continue;
    const Range visible[2] = {visible_in_page(args, span.first_position + rows[0], open_keys, page),
                              visible_in_page(args, span.first_position + rows[1], open_keys, page)};
    state.attend(base + page % kPrefillStages * Page::kBytes, args.score_scale, visible, lane);
  }

  let_next_kernel_start();
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    state.write(args, query, warp_first + lane / 4 + 8 * query < span.rows, span.first_row + rows[query], head, 0,
                lane);
  }
}

// The keys of one row and KV head, as pieces of pages: every page that it sees, or the parts of its kept blocks.
template <bool kSparse>
class Pieces {
 public:
  NYBBLE_DEVICE Pieces(const AttentionArgs& args, int row, int position, int kv_head)
      : position_(position), first_key_(args.shape.first_visible(position)) {
    count = position / kPageTokens + 1 - first_key_ / kPageTokens;
    if constexpr (kSparse) {
      block_ = args.shape.index.block;
      pieces_a_block_ = block_ % kPageTokens == 0 || kPageTokens % block_ == 0 ? ceil_div(block_, kPageTokens)
                                                                               : block_ / kPageTokens + 2;
      kept_ = kept_blocks_at(args, row, kv_head);
      count = min(position / block_ + 1, args.shape.index.kept_blocks) * pieces_a_block_;
    }
  }

  // Returns the page, and its visible keys, which may be none.
  NYBBLE_DEVICE int at(int piece, Range& visible) const {
    Range keys = {first_key_, position_ + 1};
    if constexpr (kSparse) {
      const int block = kept_[piece / pieces_a_block_];
      keys = {block * block_, min(keys.end, (block + 1) * block_)};
      piece %= pieces_a_block_;
    }
    const int page = keys.begin / kPageTokens + piece;
    visible = {keys.begin - page * kPageTokens, keys.end - page * kPageTokens};
    return min(page, position_ / kPageTokens);
  }

  int count;

 private:
  int position_;
  int first_key_;
  int block_ = 0;
  int pieces_a_block_ = 1;
  const int32_t* kept_ = nullptr;
};

template <int kChannels>
constexpr int kDecodeWarps = kChannels <= 128 ? 4 : 2;
// A warp's shared memory holds one page in bf16 or two in FP8, and in the end its partial result.
template <int kChannels>
constexpr int kDecodeWarpBytes = SharedPage<uint16_t, kChannels>::kBytes;

// A token's key, its value and a tile of its query heads, after RoPE, as padded rows in shared memory.
template <int kChannels>
class NewToken {
 public:
  // The whole block calls this, and waits for the last kernel in it.
  NYBBLE_DEVICE void make(const AttentionArgs& args, int row, int position, int kv_head, Range heads) {
    constexpr int kAtOnce = kDecodeWarps<kChannels> * kWarp * kChunk / kChannels;
    constexpr int kHeld = kChannels == 64 ? 1 : 2;
    const ChunkRope rope(args, position, kChannels);
    const uint16_t* from = args.qkv.row<uint16_t>(row) + rope.first;
    const int count = kQueriesAt + heads.size();
    wait_for_last_kernel();
#pragma unroll 1
    for (int before = 0; before < count; before += kHeld * kAtOnce) {
      const auto place_of = [&](int i) {
        return before + i * kAtOnce + static_cast<int>(threadIdx.x) * kChunk / kChannels;
      };
      uint4 held[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int place = min(place_of(i), count - 1);
        const int head = place < kQueriesAt ? args.shape.heads + place * args.shape.kv_heads + kv_head
                                            : heads.begin + place - kQueriesAt;
        held[i] = *reinterpret_cast<const uint4*>(from + head * kChannels);
      }
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const uint4 turned = narrowed(rope(args, held[i], place_of(i) >= kQueriesAt, place_of(i) == 1));
        if (place_of(i) < count) *reinterpret_cast<uint4*>(&rows_[place_of(i)][rope.first]) = turned;
      }
    }
    __syncthreads();
  }

  NYBBLE_DEVICE const uint16_t* query(int head) const { return rows_[kQueriesAt + head]; }

  // One warp puts the key and the value into its copy of their page, and into the cache if that is given.
  NYBBLE_DEVICE void store(uint8_t* copy, uint16_t* page, int token, int lane) const {
    constexpr int kChunks = kChannels / kChunk;
#pragma unroll
    for (int i = lane; i < 2 * kChunks; i += kWarp) {
      const uint4 bits = reinterpret_cast<const uint4*>(rows_[i / kChunks])[i % kChunks];
      const int row = i / kChunks * kPageTokens + token;
      *reinterpret_cast<uint4*>(copy + swizzled<2 * kChannels>(row, i % kChunks)) = bits;
      if (page != nullptr) reinterpret_cast<uint4*>(page)[row * kChunks + i % kChunks] = bits;
    }
    __syncwarp();
  }

 private:
  static constexpr int kQueriesAt = 2;

  alignas(16) uint16_t rows_[kQueriesAt + kHeadsInTile][kChannels + kChunk];
};

// Eight channels of a head's partial result. In the mail they are three boxes: the two halves' sums, and the scores.
struct PartialOctet {
  static constexpr int kBoxes = 3;
  static constexpr int kBatch = 6;  // splits whose mail a thread waits for at once

  NYBBLE_DEVICE void send(uint4* boxes) const {
    post(boxes, low.sums);
    post(boxes + 1, high.sums);
    post(boxes + 2, {low.highest, low.total});
  }

  // Merges in what the blocks of up to kBatch splits have sent.
  NYBBLE_DEVICE void receive(uint4* boxes, int splits, int stride) {
    uint4 mail[kBoxes * kBatch];
    collect(mail, kBoxes * splits, [&](int i) { return boxes + i / kBoxes * stride + i % kBoxes; });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= splits) break;
      const float4 scores = as_floats(mail[kBoxes * i + 2]);
      low.add(as_floats(mail[kBoxes * i]), scores.x, scores.y);
      high.add(as_floats(mail[kBoxes * i + 1]), scores.x, scores.y);
    }
  }

  // Merges in that of the lane so much further on. The whole warp calls this.
  NYBBLE_DEVICE void take_from_lane(int distance) {
    const auto other = [&](float own) { return __shfl_down_sync(kAllLanes, own, distance); };
    const auto other_four = [&](const float4& own) {
      return float4{other(own.x), other(own.y), other(own.z), other(own.w)};
    };
    const float2 scores = {other(low.highest), other(low.total)};
    low.add(other_four(low.sums), scores.x, scores.y);
    high.add(other_four(high.sums), scores.x, scores.y);
  }

  NYBBLE_DEVICE void write(const AttentionArgs& args, int row, int head, int channel) const {
    low.write(args, row, head, channel);
    high.write(args, row, head, channel + 4);
  }

  Partial low;
  Partial high;
};

// With more splits than one batch, all send their results. Then the last `max_blocks` share the merge, with several
// lanes for each octet, so that none waits for memory twice. They wait for each other, and so must all fit the GPU.
template <int kChannels>
NYBBLE_DEVICE void merge_many_splits(const AttentionArgs& args, uint4* boxes, int split_boxes, int splits,
                                     int max_blocks, int row, Range heads) {
  constexpr int kThreads = kDecodeWarps<kChannels> * kWarp;
  static_assert(kMaxSplits <= 8 * PartialOctet::kBatch);
  const int lane_bits = splits <= 2 * PartialOctet::kBatch ? 1 : (splits <= 4 * PartialOctet::kBatch ? 2 : 3);
  const int own_lane = threadIdx.x % (1 << lane_bits);
  const int octets = heads.size() * kChannels / kChunk;
  const int blocks = min(splits, max_blocks);
  const int own_block = splits - 1 - blockIdx.z;
#pragma unroll 1
  for (int first = own_block * kThreads; own_block < blocks && first < octets << lane_bits;
       first += blocks * kThreads) {
    const int octet = (first + threadIdx.x) >> lane_bits;
    PartialOctet merged;
    merged.receive(boxes + own_lane * split_boxes + octet * PartialOctet::kBoxes,
                   octet < octets ? ((splits - 1 - own_lane) >> lane_bits) + 1 : 0, split_boxes << lane_bits);
#pragma unroll 1
    for (int bit = 0; bit < lane_bits; ++bit) merged.take_from_lane(1 << bit);
    if (own_lane == 0 && octet < octets)
      merged.write(args, row, heads.begin + octet * kChunk / kChannels, octet * kChunk % kChannels);
  }
}

enum class Keys {
  kCached,
  kKept,     // by the block index
  kWithNew,  // the token's own is not cached yet, and its queries have had no RoPE
};

// For decoding, and for every row under a block index. The 16 queries of a warp are heads of one GQA group, so that
// it is read once. Blocks in z split the pieces, and warps split a block's. Warps merge through shared memory, and the
// block of the last split, or the last few, get the others' results by mail.
template <typename Stored, int kChannels, Keys kKeys>
__global__ void __launch_bounds__(kDecodeWarps<kChannels>* kWarp, 3)
    attend_rows(const __grid_constant__ AttentionArgs args, int merging_blocks) {
  constexpr bool kSparse = kKeys == Keys::kKept;
  constexpr bool kNew = kKeys == Keys::kWithNew;
  using Page = SharedPage<Stored, kChannels>;
  constexpr int kWarps = kDecodeWarps<kChannels>;
  constexpr int kHeadFloats = partial_floats(kChannels);
  // With room for two pages, a warp attends to the one before that which it has just asked for.
  constexpr int kLag = kIsFp8<Stored> ? 1 : 0;
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  if (kSparse) wait_for_last_kernel();
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int row = kNew ? blockIdx.x : row_of_block(args);
  const SequenceSpan span = kNew ? args.step.sequences[row] : span_of(args, row);
  const int group = args.shape.heads / args.shape.kv_heads;
  const int kv_head = blockIdx.y % args.shape.kv_heads;
  const int heads_before = blockIdx.y / args.shape.kv_heads * kHeadsInTile;
  const int first_head = kv_head * group + heads_before;
  const int heads = min(kHeadsInTile, group - heads_before);

  const Pieces<kSparse> pieces(args, row, position_of(span, row), kv_head);
  const int pieces_a_split = round_up(ceil_div(pieces.count, static_cast<int>(gridDim.z)), kWarps);
  const int splits = ceil_div(pieces.count, pieces_a_split);
  const int first_piece = blockIdx.z * pieces_a_split + warp;
  const int end_piece = min(pieces.count, first_piece - warp + pieces_a_split);
  if (blockIdx.z >= splits) return;
  uint8_t* own = shared + warp * kDecodeWarpBytes<kChannels>;
  const auto stage_of = [&](int piece) { return shared_address(own) + piece / kWarps % (kLag + 1) * Page::kBytes; };
  const int position = position_of(span, row);
  const int fresh_pages = kNew ? 0 : position / kPageTokens + 1 - first_fresh_key(span) / kPageTokens;
  Range last_keys;
  Range keys;
  Range next_keys;
  Stored* page = nullptr;
  Stored* next_page =
      first_piece < end_piece ? page_at<Stored>(args, span, pieces.at(first_piece, next_keys), kv_head) : nullptr;
  const auto fetch = [&](int piece) {
    if (piece >= pieces.count - fresh_pages && !kNew) wait_for_last_kernel();
    last_keys = keys;
    keys = next_keys;
    page = next_page;
    if (piece < end_piece) Page::template fetch<kWarp>(page, keys.end - (kNew ? 1 : 0), lane, stage_of(piece));
    commit_copies();
    if (piece + kWarps < end_piece)
      next_page = page_at<Stored>(args, span, pieces.at(piece + kWarps, next_keys), kv_head);
  };

  fetch(first_piece);
  __shared__ std::conditional_t<kNew, NewToken<kChannels>, char> token;
  const auto query_of = [&](int head) -> const uint16_t* {
    if constexpr (kNew) {
      return token.query(min(head, heads - 1));
    } else {
      return query_at(args, row, first_head + min(head, heads - 1));
    }
  };
  if constexpr (kNew) token.make(args, row, position, kv_head, {first_head, first_head + heads});
  wait_for_last_kernel();
  AttentionWarp<Stored, kChannels> state;
  state.load_queries(query_of(lane / 4), query_of(lane / 4 + 8), lane);
  for (int piece = first_piece; piece < end_piece + kLag * kWarps; piece += kWarps) {
    if (piece > first_piece) fetch(piece);
    wait_for_copies<kLag>();
    __syncwarp();
    if constexpr (kNew) {
      if (piece == pieces.count - 1) token.store(own, heads_before == 0 ? page : nullptr, position % kPageTokens, lane);
    }
    const Range ready = kLag == 0 ? keys : last_keys;
    if (kLag == 0 || piece > first_piece)
      state.attend(stage_of(piece - kLag * kWarps), args.score_scale, {ready, ready}, lane);
    __syncwarp();
  }

#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const int head = lane / 4 + 8 * query;
    state.write_partial(query, head < heads, reinterpret_cast<float*>(own) + head * kHeadFloats, 0, kChannels, lane);
  }
  __syncthreads();

  const bool has_many_splits = splits > PartialOctet::kBatch + 1;
  const int split_boxes = min(kHeadsInTile, group) * (kChannels / kChunk * PartialOctet::kBoxes);
  uint4* boxes =
      reinterpret_cast<uint4*>(args.mailbox) + (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z * split_boxes;
#pragma unroll 1
  for (int octet = threadIdx.x; octet < heads * kChannels / kChunk; octet += kWarps * kWarp) {
    const int head = octet * kChunk / kChannels;
    const int channel = octet * kChunk % kChannels;
    const auto of_warps = [&](int first) {
      return Partial(reinterpret_cast<const float*>(shared) + head * kHeadFloats, first, kChannels, kWarps,
                     kDecodeWarpBytes<kChannels> / sizeof(float));
    };
    PartialOctet merged = {of_warps(channel), of_warps(channel + 4)};
    if (blockIdx.z + 1 < splits || has_many_splits) {
      merged.send(boxes + blockIdx.z * split_boxes + octet * PartialOctet::kBoxes);
    } else {
      merged.receive(boxes + octet * PartialOctet::kBoxes, splits - 1, split_boxes);
      merged.write(args, row, first_head + head, channel);
    }
  }
  if (has_many_splits)
    merge_many_splits<kChannels>(args, boxes, split_boxes, splits, merging_blocks, row,
                                 {first_head, first_head + heads});
}

template <typename Stored, int kChannels, Keys kKeys>
cudaError_t launch_rows(const Queue& queue, const AttentionArgs& args, int rows) {
  const int head_tiles = args.shape.kv_heads * ceil_div(args.shape.heads / args.shape.kv_heads, kHeadsInTile);
  const int merging_blocks = std::max(1, queue.multiprocessors / (2 * rows * head_tiles));
  return launch(queue, attend_rows<Stored, kChannels, kKeys>,
                dim3(rows, head_tiles, key_splits(queue, rows * head_tiles)), kDecodeWarps<kChannels> * kWarp,
                kDecodeWarps<kChannels> * kDecodeWarpBytes<kChannels>, args, merging_blocks);
}

// Calls `launch` with the type and the width of the cache as its template arguments.
cudaError_t with_cache(const AttentionArgs& args, const auto& launch) {
  const auto by_width = [&]<typename Stored>(Stored) {
    if (args.channels == 64) return launch.template operator()<Stored, 64>();
    return args.channels == 128 ? launch.template operator()<Stored, 128>() : launch.template operator()<Stored, 256>();
  };
  return args.shape.fp8 ? by_width(uint8_t{}) : by_width(uint16_t{});
}

}  // namespace

cudaError_t launch_rope_and_decode(const Queue& queue, const AttentionArgs& args) {
  return with_cache(args, [&]<typename Stored, int kChannels>() {
    return launch_rows<uint16_t, kChannels, Keys::kWithNew>(queue, args, args.step.rows);
  });
}

cudaError_t launch_decode_attention(const Queue& queue, const AttentionArgs& args) {
  return with_cache(args, [&]<typename Stored, int kChannels>() {
    if (args.shape.index.dim > 0) return launch_rows<Stored, kChannels, Keys::kKept>(queue, args, args.step.decoding);
    return launch_rows<Stored, kChannels, Keys::kCached>(queue, args, args.step.decoding);
  });
}

cudaError_t launch_attention(const Queue& queue, const AttentionArgs& args) {
  return with_cache(args, [&]<typename Stored, int kChannels>() {
    if (args.shape.index.dim > 0) return launch_rows<Stored, kChannels, Keys::kKept>(queue, args, args.step.rows);
    const int single_rows = queue.batch_invariant ? args.step.decoding : 0;
    cudaError_t status = cudaSuccess;
    if (const int tiles = args.step.query_tiles + single_rows; tiles > 0) {
      status = launch(queue, attend_prefill<Stored, kChannels>, tiles * args.shape.heads, 128,
                      kPrefillStages * SharedPage<Stored, kChannels>::kBytes, args);
    }
    return status != cudaSuccess || single_rows == args.step.decoding ? status : launch_decode_attention(queue, args);
  });
}

}  // namespace nybble::cuda
