#pragma once

// What the host asks of the kernels under device/, but for attention. Pointers are to device memory.

#include <cuda_runtime_api.h>

#include <algorithm>

#include "backends/cuda/weight_layout.h"
#include "formats/plain_weights.h"
#include "ops/sampling.h"
#include "ops/sequence_span.h"

namespace nybble::cuda {

struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  // A kernel may start before the last one ends, and loads what is constant until it must wait for it.
  bool overlaps = false;
  bool batch_invariant = false;
  mutable bool ends_in_gemv = false;  // the last launch was a GEMV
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
  int decoding = 0;  // rows that attend alone, whose tiles follow the others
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
  int max_tiles = 0;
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
// Adds to fp32, and overwrites bf16.
cudaError_t launch_combine(const Queue& queue, const DeviceRoutes& routes, int top_k, const Matrix& outputs,
                           const Matrix& residual, int tokens);

inline constexpr int kWidestSylvester = 256;

// What may differ between the experts of a grouped GEMM.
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
// An output of E4M3 or int8 has those scales or else `group_scales`, and the two halves of every 16 inputs alternate.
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
  float* group_scales = nullptr;  // [group][row]
  int group_scales_stride = 0;
};
cudaError_t launch_prologue(const Queue& queue, const PrologueArgs& args, int rows);

// Multiplies the fp32 output of a prologue by its rotation's dense factor, each entry of which stands for a run of
// inputs.
cudaError_t launch_mix(const Queue& queue, const PrologueArgs& before, const Matrix& to, int dense, int rows);

struct GemmArgs {
  const uint8_t* weights = nullptr;
  WeightLayout layout;
  int outputs = 0;
  Epilogue epilogue = Epilogue::kStore;
  Gating gating;
  Matrix input;  // bf16, with zeros up to the end of the last tile; or bytes, up to that of the last two
  const float* token_scales = nullptr;
  const float* group_scales = nullptr;  // the prologue's, padded to whole tiles of rows
  int group_scales_stride = 0;
  Matrix output;
  int rows = 0;  // of the output
  // For a grouped GEMM, whose rows are pairs.
  DeviceRoutes routes;
  const int32_t* member_of_expert = nullptr;  // -1 for other grouped GEMMs' experts; null if there are none
  size_t member_bytes = 0;
  int pairs_an_input = 1;
  bool routes_are_old = false;  // made before the last GEMM, and so safe to read while that still runs

  constexpr bool has_byte_input() const { return input.type != Element::kBF16; }
};
template <Element kElement>
cudaError_t launch_gemm_of(const Queue& queue, const GemmArgs& args);

cudaError_t launch_look_up(const Queue& queue, const DeviceStep& step, const uint8_t* bf16_strips, int strip_bytes,
                           Range tokens, const Matrix& output);
// Fills the strips from `made` on with words drawn at random from those before, and with their scales.
cudaError_t launch_random_strips(const Queue& queue, uint8_t* weights, const WeightLayout& layout, int made,
                                 int strips);
// `terms` are `count` arrays of `size` floats.
cudaError_t launch_add_in_order(const Queue& queue, const float* terms, int count, int size, float* sums);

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
// Writes rows `range` of the GEMM's order as bf16 strips.
cudaError_t launch_dequantize(const Queue& queue, const PlainWeights& weights, Range range, const WeightLayout& layout,
                              uint8_t* strips);
// A grouped GEMM, whose members follow each other in all three arrays.
cudaError_t launch_plain_experts(const Queue& queue, const PlainWeights& weights, const GemmArgs& args);
cudaError_t launch_plain_look_up(const Queue& queue, const DeviceStep& step, const PlainWeights& weights,
                                 int first_token, const Matrix& output);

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
