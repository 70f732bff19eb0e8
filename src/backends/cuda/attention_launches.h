#pragma once

// What the host asks of the attention kernels under device/. Pointers are to device memory.

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/attention_layout.h"
#include "backends/cuda/device_step.h"
#include "backends/cuda/prologue_launches.h"
#include "backends/cuda/queue.h"

namespace nybble::cuda {

inline constexpr int kMaxSplits = 32;
inline constexpr int kHeadsInTile = 16;

// Rows whose blocks are scored at a time, which bounds the scratch.
inline constexpr int kIndexSlabRows = 1024;

struct HeadNorm {
  const float* weight = nullptr;
  float epsilon = 0;
};

struct IndexArgs {
  int channels = 0;
  int max_blocks = 0;
  HeadNorm query_norm;
  HeadNorm key_norm;
  uint16_t* queries = nullptr;     // [row][KV head][channel]
  uint16_t* cache = nullptr;       // [page][token][channel]
  uint32_t* block_keys = nullptr;  // [row of the slab][KV head][block]
  int32_t* kept = nullptr;         // [row][KV head][place]; -1 in places that are left over
};

struct AttentionArgs {
  DeviceStep step;
  AttentionProblem shape;
  int channels = 0;  // of a head in the cache and in `queries`
  int kv_kind = 0;
  float score_scale = 1;  // times the scale of the keys
  KvScales kv_scales;
  const float* frequencies = nullptr;
  const uint8_t* axes = nullptr;  // as in Rope, or null
  int rotated_pairs = 0;
  float rope_factor = 1;
  HeadNorm query_norm;
  HeadNorm key_norm;
  const float* sinks = nullptr;
  IndexArgs index;
  Matrix qkv;
  uint16_t* queries = nullptr;  // [row][head][channel]
  void* cache = nullptr;
  // For each of partial_blocks(), [kHeadsInTile][partial_floats()]. For segments, [row][KV head][segment][head][...].
  float* partials = nullptr;
  int max_segments = 0;
  bool expands = false;          // MLA's long chunks are left to its expanded form
  bool is_widened = false;       // the cache and the page tables are a copy that the last kernel makes
  uint32_t* arrivals = nullptr;  // zero between launches
  uint32_t* mailbox = nullptr;   // of decode_mail_bytes()
  Matrix output;
};
constexpr int partial_floats(int channels) { return channels + 4; }
// Decoding is split by keys only while that takes no more blocks than this.
constexpr int partial_blocks(const Queue& queue) { return 2 * queue.multiprocessors; }
// Eight channels of a partial result take twelve words.
constexpr size_t decode_mail_bytes(const Queue& queue, const AttentionArgs& args) {
  return 6 * size_t{1} * partial_blocks(queue) * std::min(int{kHeadsInTile}, args.shape.heads / args.shape.kv_heads) *
         args.channels;
}
constexpr int key_splits(const Queue& queue, int blocks) {
  return queue.batch_invariant ? 1 : std::clamp(partial_blocks(queue) / blocks, 1, int{kMaxSplits});
}
// Whether RoPE can take the heads in chunks of 16 bytes.
inline bool has_whole_chunks(const AttentionArgs& args) {
  const AttentionProblem& shape = args.shape;
  return !shape.latent && shape.index.dim == 0 && shape.head_dim == args.channels &&
         std::has_single_bit<unsigned>(args.channels) && args.channels >= 2 * kChunk && args.channels <= kWidestHead &&
         args.rotated_pairs % kChunk == 0 && (args.query_norm.weight == nullptr) == (args.key_norm.weight == nullptr) &&
         reinterpret_cast<uintptr_t>(args.qkv.data) % sizeof(uint4) == 0 && args.qkv.stride % kChunk == 0;
}

cudaError_t launch_block_index(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_mla(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_rope_and_store(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_attention(const Queue& queue, const AttentionArgs& args);
// With RoPE and the write to the cache, for a step of lone tokens, whole chunks and a bf16 cache.
cudaError_t launch_rope_and_decode(const Queue& queue, const AttentionArgs& args);
// These two take only the rows that attend alone.
cudaError_t launch_decode_attention(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_mla_decode(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_warpgroup_attention(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_mla_warpgroups(const Queue& queue, const AttentionArgs& args);

// The pages of some sequences, to be copied from an FP8 cache into one of bf16. That has page tables of its own, laid
// out as the step's.
struct Widening {
  static constexpr int kMaxSequences = 64;
  struct Run {
    int first_entry;  // of the page tables
    int pages;
    int first_copy;
  };

  std::array<Run, kMaxSequences> runs;
  int sequences = 0;
  uint16_t* cache = nullptr;
  int32_t* page_tables = nullptr;
};
cudaError_t launch_widening(const Queue& queue, const AttentionArgs& args, const Widening& widening);

cudaError_t launch_plain_attention(const Queue& queue, const AttentionArgs& args);

}  // namespace nybble::cuda
