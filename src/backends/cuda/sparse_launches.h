#pragma once

// What the host asks of the kernels for sparse attention: the indexer, pooling, and MLA over chosen entries. Pointers
// are to device memory, and rows of bf16 start on multiples of 16 bytes.

#include "backends/cuda/device_step.h"
#include "backends/cuda/op_limits.h"
#include "backends/cuda/queue.h"
#include "ops/matrix.h"

namespace nybble::cuda {

// The pages of an op, laid out as for its portable kernel, and the step's way to them.
struct CacheArgs {
  uint16_t* rows = nullptr;
  int kv_kind = 0;
  int entry_tokens = 1;
  int page_entries = 0;
  Matrix fresh;  // of bf16: the input that is cached
  // If not, the op's kernel reads the step's entries from `fresh`, and stores them itself.
  bool is_filled = false;
  const SequenceSpan* sequences = nullptr;
  const int32_t* sequence_of_row = nullptr;
  const int32_t* pages = nullptr;
};
cudaError_t launch_fill_cache(const Queue& queue, const CacheArgs& cache, int rows);

// A RotaryOp whose pairs are neighbours. With no pairs it changes nothing.
struct TurnArgs {
  const float* frequencies = nullptr;
  int pairs = 0;
  int first_pair = 0;  // of a head
  int earlier = 0;
  float factor = 1;
};

struct SparseMlaArgs {
  CacheArgs cache;
  int heads = 0;
  int kv_heads = 1;  // more only in GQA
  float score_scale = 0;
  int window = 0;
  const float* sinks = nullptr;
  TurnArgs turn;  // of the output
  Matrix queries;
  Matrix listed;  // these two may have no data
  Matrix so_far;
  Matrix output;   // fp32 if it is unfinished, and otherwise bf16
  int splits = 1;  // the launch chooses it
};
// The first shares out a few rows' entries, and calls the second for more rows.
cudaError_t launch_sparse_mla(const Queue& queue, SparseMlaArgs args, int rows);
cudaError_t launch_sparse_mla_warpgroups(const Queue& queue, const SparseMlaArgs& args, int rows);
// The first one's kernel over a cache of [keys | values], for any number of rows.
cudaError_t launch_sparse_gqa(const Queue& queue, SparseMlaArgs args, int rows);

struct IndexerArgs {
  CacheArgs cache;
  int columns_each = 1;
  Matrix queries;
  Matrix weights;
  Matrix output;
  // Scratch: the choice_key() of each entry's score, for the rows from `first_row` on.
  uint32_t* scores = nullptr;
  int scores_stride = 0;  // a multiple of 4
  int first_row = 0;
  int rows = 0;
};
cudaError_t launch_index_scores(const Queue& queue, const IndexerArgs& args);
cudaError_t launch_index_choice(const Queue& queue, const IndexerArgs& args);

// An RMS norm of each head and then any RoPE or sigmoid gate, of the input or of what a GatedPoolOp makes of it.
struct HeadNormArgs {
  CacheArgs cache;  // without pooling, only its step and its input, of either type
  int size = 0;     // of a head
  const float* weights = nullptr;
  bool has_own_weights = false;  // each head has
  float epsilon = 0;
  TurnArgs turn;
  Matrix gates;  // with no data, or of bf16 as the input then is
  Matrix output;
  int group = 0;  // of pooled tokens
  bool overlaps = false;
  const float* biases = nullptr;
};
cudaError_t launch_head_norm(const Queue& queue, const HeadNormArgs& args, int rows);
cudaError_t launch_pooled_norm(const Queue& queue, const HeadNormArgs& args, int rows);

}  // namespace nybble::cuda
