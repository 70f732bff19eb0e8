#pragma once

// Addresses in the paged KV cache and in the running step, for the attention, RoPE and block-index kernels. The cache
// is [page][KV head][keys, then values][token][channel], and a latent cache has no values.

#include "backends/cuda/attention_launches.h"
#include "backends/cuda/device/primitives.cuh"

namespace nybble::cuda {

// Kernels take the type that the cache stores as a parameter: uint16_t for bf16, or uint8_t for E4M3.
template <typename Stored>
inline constexpr bool kIsFp8 = sizeof(Stored) == 1;
// The channels in 16 bytes.
template <typename Stored>
inline constexpr int kChunkChannels = 16 / sizeof(Stored);

// One KV head of a sequence's page number `index`: kPageTokens keys, and then as many values.
template <typename Stored>
NYBBLE_DEVICE Stored* page_at(const AttentionArgs& args, const SequenceSpan& span, int index, int kv_head) {
  const size_t page = args.step.pages[span.page_table(args.kv_kind) + index];
  return static_cast<Stored*>(args.cache) +
         (page * args.shape.kv_heads + kv_head) * (args.shape.latent ? 1 : 2) * kPageTokens * args.channels;
}

NYBBLE_DEVICE uint16_t* query_at(const AttentionArgs& args, int row, int head) {
  return args.queries + (static_cast<size_t>(row) * args.shape.heads + head) * args.channels;
}

NYBBLE_DEVICE uint16_t* index_query_at(const AttentionArgs& args, int row, int kv_head) {
  return args.index.queries + (static_cast<size_t>(row) * args.shape.kv_heads + kv_head) * args.index.channels;
}

NYBBLE_DEVICE uint16_t* index_key_at(const AttentionArgs& args, const SequenceSpan& span, int position) {
  const size_t page = args.step.pages[span.page_table(args.kv_kind) + position / kPageTokens];
  return args.index.cache + (page * kPageTokens + position % kPageTokens) * args.index.channels;
}

NYBBLE_DEVICE int32_t* kept_blocks_at(const AttentionArgs& args, int row, int kv_head) {
  return args.index.kept + (static_cast<size_t>(row) * args.shape.kv_heads + kv_head) * args.shape.index.kept_blocks;
}

NYBBLE_DEVICE SequenceSpan span_of(const AttentionArgs& args, int row) {
  return args.step.sequences[args.step.sequence_of_row[row]];
}
NYBBLE_DEVICE int position_of(const SequenceSpan& span, int row) { return span.first_position + row - span.first_row; }
// All rows of the span see the keys before this one.
NYBBLE_DEVICE int open_keys_of(const AttentionArgs& args, const SequenceSpan& span) {
  return args.shape.both_ways ? span.open_keys : 0;
}

// For a grid with a block in x for every row of the step, or only for those that attend alone.
NYBBLE_DEVICE int row_of_block(const AttentionArgs& args) {
  if (gridDim.x == args.step.rows) return blockIdx.x;
  const QueryTile tile = args.step.tiles[args.step.query_tiles + blockIdx.x];
  return args.step.sequences[tile.sequence].first_row + tile.first;
}

// Keys before this one were written in earlier steps. A span that starts a page may be a new sequence's, whose cached
// prefix another sequence of this very step computes.
NYBBLE_DEVICE int first_fresh_key(const SequenceSpan& span) {
  return span.first_position % kPageTokens == 0 ? 0 : span.first_position;
}

}  // namespace nybble::cuda
