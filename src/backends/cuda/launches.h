#pragma once

// What the host asks of the kernels under device/. Pointers are to device memory.

#include <cuda_runtime_api.h>

#include <algorithm>

#include "backends/cuda/attention_layout.h"
#include "backends/cuda/weight_layout.h"
#include "formats/plain_weights.h"
#include "ops/step.h"

namespace nybble::cuda {

struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  // A kernel may start before the last one ends, and loads what is constant until it must wait for it.
  bool overlaps = false;
  bool batch_invariant = false;
  mutable bool ends_in_one_row = false;  // the last launch was a product for a single token
};

inline constexpr int kQueryTileRows = 64;

// Up to kQueryTileRows rows of one sequence.
struct QueryTile {
  int32_t sequence;
  int32_t first;  // counted from the sequence's first row
};

// A Step, as the kernels read it.
struct DeviceStep {
  int rows = 0;
  int outputs = 0;
  int query_tiles = 0;
  int decoding = 0;  // sequences of one row, whose tiles follow the others
  bool penalizes = false;
  bool filters = false;
  bool reports = false;
  const SamplingRow* sampling = nullptr;
  const SequenceSpan* sequences = nullptr;
  const int32_t* tokens = nullptr;
  const int32_t* sequence_of_row = nullptr;
  const QueryTile* tiles = nullptr;
  const int32_t* output_rows = nullptr;
  const int32_t* pages = nullptr;
  SeenToken* seen = nullptr;
  const uint32_t* masks = nullptr;
  TokenScores* scores = nullptr;
  int32_t* sampled = nullptr;  // holds the last step's tokens until this one samples
};

// Consecutive places among the sorted pairs, all of one expert. A tile that is not used has no rows.
struct alignas(16) RowTile {
  int32_t expert = 0;
  int32_t first = 0;
  int32_t rows = 0;
};

struct DeviceRoutes {
  int32_t* choices = nullptr;  // by pair
  int32_t* pairs = nullptr;    // sorted by expert
  float* weights = nullptr;    // by pair
  RowTile* tiles = nullptr;
  int tile_rows = 0;  // the most in a tile
  int most_tiles = 0;
};

struct RouteArgs {
  RoutingRule rule;
  const float* choice_bias = nullptr;
  Matrix logits;
  int tokens = 0;
  DeviceRoutes routes;
  uint32_t* arrivals = nullptr;
};
cudaError_t launch_route(const Queue& queue, const RouteArgs& args);
cudaError_t launch_combine(const Queue& queue, const DeviceRoutes& routes, int top_k, const Matrix& outputs,
                           const Matrix& residual, int tokens);

inline constexpr int kWidestSylvester = 256;

// What may differ between the experts of a bank.
struct InputConstants {
  const int32_t* order = nullptr;
  const float* gains = nullptr;
  const float* matrix = nullptr;  // a rotation's dense factor
  float rotation_factor = 1;
  float stored_scale = 1;
  int stored_zero = 0;
};

// Gathers, normalises, multiplies by the gains, rotates and rounds. The output is padded with zeros to its stride.
// A stored scale is left out of it, and so is one for the whole token, which goes to `token_scales`.
// An output of E4M3 or int8 always has those scales, and the two halves of every 16 of its inputs alternate.
struct PrologueArgs {
  Matrix input;
  Matrix output;
  InputConstants constants;
  // If set, each row is a pair, and takes the constants of its expert.
  const InputConstants* of_experts = nullptr;
  const int32_t* choices = nullptr;
  int rows_an_input = 1;
  bool normalizes = false;
  float epsilon = 0;
  int sylvester = 1;
  bool rounds = false;
  ActivationRounding rounding;  // groups are powers of two from 8 to 256
  float* token_scales = nullptr;
};
cudaError_t launch_prologue(const Queue& queue, const PrologueArgs& args, int rows);

// Multiplies the fp32 output of a prologue by its rotation's dense factor, each entry of which stands for a run of
// inputs.
cudaError_t launch_mix(const Queue& queue, const PrologueArgs& before, const Matrix& to, int dense, int rows);

struct ProductArgs {
  const uint8_t* weights = nullptr;
  WeightLayout layout;
  int outputs = 0;
  Epilogue epilogue = Epilogue::kStore;
  Gating gating;
  Matrix input;  // bf16, with zeros up to the end of the last tile; or bytes, up to that of the last two
  const float* token_scales = nullptr;
  Matrix output;
  int rows = 0;  // of the output
  // For a bank of experts, whose rows are pairs.
  DeviceRoutes routes;
  const int32_t* member_of_expert = nullptr;  // -1 for other banks' experts; null if there are none
  size_t member_bytes = 0;
  int pairs_an_input = 1;
  bool routes_are_old = false;  // made before the last product, and so safe to read while that still runs

  constexpr bool has_byte_input() const { return input.type != Element::kBF16; }
};
template <Element kElement>
cudaError_t launch_product_of(const Queue& queue, const ProductArgs& args);

cudaError_t launch_look_up(const Queue& queue, const DeviceStep& step, const uint8_t* bf16_strips, int strip_bytes,
                           const Matrix& output);
// Fills the strips from `made` on with words drawn at random from those before, and with their scales.
cudaError_t launch_random_strips(const Queue& queue, uint8_t* weights, const WeightLayout& layout, int made,
                                 int strips);
cudaError_t launch_gather_outputs(const Queue& queue, const DeviceStep& step, const Matrix& from, const Matrix& to);
cudaError_t launch_narrow(const Queue& queue, const Matrix& from, const Matrix& to, int rows);
cudaError_t launch_gate(const Queue& queue, const Gating& gating, const Matrix& gate_up, const Matrix& output,
                        int rows);

// The emulation's weights, as the checkpoint orders them.
struct PlainWeights {
  const uint8_t* rows;
  PlainLayout layout;
  const float* bias;
  const float* outer_scales;
  int outputs;
  int inputs;
  bool gated;
};
// Writes rows `range` of the product's order as bf16 strips.
cudaError_t launch_dequantize(const Queue& queue, const PlainWeights& weights, Range range, const WeightLayout& layout,
                              uint8_t* strips);
// A bank of experts, whose members follow each other in all three arrays.
cudaError_t launch_plain_experts(const Queue& queue, const PlainWeights& weights, const ProductArgs& args);
cudaError_t launch_plain_look_up(const Queue& queue, const DeviceStep& step, const PlainWeights& weights,
                                 const Matrix& output);

inline constexpr int kMostSplits = 32;
inline constexpr int kHeadsInTile = 16;

// Rows whose blocks are scored at a time, which bounds the scratch.
inline constexpr int kIndexSlabRows = 1024;

struct HeadNorm {
  const float* weight = nullptr;
  float epsilon = 0;
};

struct IndexArgs {
  int channels = 0;
  int most_blocks = 0;
  HeadNorm query_norm;
  HeadNorm key_norm;
  uint16_t* queries = nullptr;     // [row][KV head][channel]
  uint16_t* cache = nullptr;       // [page][token][channel]
  uint32_t* block_keys = nullptr;  // [row of the slab][KV head][block]
  int32_t* kept = nullptr;         // [row][KV head][place]
};

struct AttentionArgs {
  DeviceStep step;
  AttentionProblem shape;
  int channels = 0;  // of a head in the cache and in `queries`
  int kv_kind = 0;
  float score_scale = 1;  // times the scale of the keys
  KvScales kv_scales;
  const float* frequencies = nullptr;
  int rotated_pairs = 0;
  float rope_factor = 1;
  HeadNorm query_norm;
  HeadNorm key_norm;
  const float* sinks = nullptr;
  IndexArgs index;
  Matrix qkv;
  uint16_t* queries = nullptr;  // [row][head][channel]
  void* cache = nullptr;
  float* partials = nullptr;     // for each of partial_blocks(), [kHeadsInTile][partial_floats()]
  uint32_t* arrivals = nullptr;  // zero between launches
  Matrix output;
};
constexpr int partial_floats(int channels) { return channels + 4; }
// Decoding is split by keys only while that takes no more blocks than this.
constexpr int partial_blocks(const Queue& queue) { return 2 * queue.multiprocessors; }
constexpr int key_splits(const Queue& queue, int blocks) {
  return queue.batch_invariant ? 1 : std::clamp(partial_blocks(queue) / blocks, 1, int{kMostSplits});
}
cudaError_t launch_block_index(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_latent_attention(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_rope_and_store(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_attention(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_decode_attention(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_warpgroup_attention(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_plain_attention(const Queue& queue, const AttentionArgs& args);

// One an output; zero between steps, but for the filter's fields.
struct DrawState {
  unsigned long long best;
  uint32_t arrivals;
  float highest;
  uint32_t farthest_kept;
  float raw_highest;
  float log_total;
};
cudaError_t launch_sampling(const Queue& queue, const DeviceStep& step, const Matrix& logits, DrawState* states);

}  // namespace nybble::cuda
