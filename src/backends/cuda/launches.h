#pragma once

// What the host asks of the kernels under device/. Pointers are to device memory.

#include <cuda_runtime_api.h>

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
  int decoding = 0;  // sequences of one row, which attention splits by keys instead
  int query_tiles = 0;
  bool penalizes = false;
  bool filters = false;
  const SamplingRow* sampling = nullptr;
  const SequenceSpan* sequences = nullptr;
  const int32_t* tokens = nullptr;
  const int32_t* sequence_of_row = nullptr;
  const int32_t* decoding_sequences = nullptr;
  const QueryTile* tiles = nullptr;
  const int32_t* output_rows = nullptr;
  const int32_t* pages = nullptr;
  const SeenToken* seen = nullptr;
  int32_t* sampled = nullptr;  // holds the last step's tokens until this one samples
};

inline constexpr int kWidestSylvester = 256;

// Gathers, normalises, multiplies by the gains, rotates and rounds. The output is padded with zeros to its stride.
// A stored scale is left out of it, and so is one for the whole token, which goes to `token_scales`.
struct PrologueArgs {
  Matrix input;
  Matrix output;
  const int32_t* order = nullptr;
  bool normalizes = false;
  float epsilon = 0;
  const float* gains = nullptr;
  int sylvester = 1;
  float rotation_factor = 1;
  bool rounds = false;
  ActivationRounding rounding;  // groups are powers of two from 8 to 256
  float* token_scales = nullptr;
};
cudaError_t launch_prologue(const Queue& queue, const PrologueArgs& args, int rows);

// A rotation's dense factor, between fp32 matrices. Each of its entries stands for a run of inputs.
struct MixArgs {
  Matrix from;
  Matrix to;
  const float* matrix = nullptr;
  int dense = 0;
  int run = 1;
};
cudaError_t launch_mix(const Queue& queue, const MixArgs& args, int rows);

struct ProductArgs {
  const uint8_t* weights = nullptr;
  WeightLayout layout;
  int outputs = 0;
  Epilogue epilogue = Epilogue::kStore;
  Matrix input;           // bf16, with zeros up to the end of the last tile
  float input_scale = 1;  // unless there is one for each token
  const float* token_scales = nullptr;
  Matrix output;
  int rows = 0;
};
template <Element kElement>
cudaError_t launch_product_of(const Queue& queue, const ProductArgs& args);

cudaError_t launch_look_up(const Queue& queue, const DeviceStep& step, const uint8_t* bf16_strips, int strip_bytes,
                           const Matrix& output);
// Fills the strips from `made` on with words drawn at random from those before, and with their scales.
cudaError_t launch_random_strips(const Queue& queue, uint8_t* weights, const WeightLayout& layout, int made,
                                 int strips);
cudaError_t launch_gather_outputs(const Queue& queue, const DeviceStep& step, const Matrix& from, const Matrix& to);
cudaError_t launch_gate(const Queue& queue, const Matrix& gate_up, const Matrix& output, int rows);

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
cudaError_t launch_plain_look_up(const Queue& queue, const DeviceStep& step, const PlainWeights& weights,
                                 const Matrix& output);

inline constexpr int kMostSplits = 32;
inline constexpr int kHeadsInTile = 16;

struct AttentionArgs {
  DeviceStep step;
  AttentionProblem shape;
  int channels = 0;  // of a head in the cache and in `queries`
  int kv_kind = 0;
  float score_scale = 1;
  const float* frequencies = nullptr;
  int rotated_pairs = 0;
  float rope_factor = 1;
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  float query_epsilon = 0;
  float key_epsilon = 0;
  Matrix qkv;
  uint16_t* queries = nullptr;  // [row][head][channel]
  uint16_t* cache = nullptr;
  float* partials = nullptr;     // for each of partial_blocks(), [kHeadsInTile][partial_floats()]
  uint32_t* arrivals = nullptr;  // zero between launches
  Matrix output;
};
constexpr int partial_floats(int channels) { return channels + 4; }
// Decoding is split by keys only while that takes no more blocks than this.
constexpr int partial_blocks(const Queue& queue) { return 2 * queue.multiprocessors; }
cudaError_t launch_rope_and_store(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_attention(const Queue& queue, const AttentionArgs& args);
cudaError_t launch_plain_attention(const Queue& queue, const AttentionArgs& args);

// One an output; zero between steps, but for the filter's fields.
struct DrawState {
  unsigned long long best;
  uint32_t arrivals;
  float highest;
  uint32_t farthest_kept;
};
cudaError_t launch_sampling(const Queue& queue, const DeviceStep& step, const Matrix& logits, DrawState* states);

}  // namespace nybble::cuda
