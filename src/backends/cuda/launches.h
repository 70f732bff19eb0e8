#pragma once

// What the host asks of the GEMM kernels under device/, and of those that read their weights. Pointers are to device
// memory.

#include "backends/cuda/queue.h"
#include "backends/cuda/weight_layout.h"
#include "formats/plain_weights.h"
#include "ops/linear.h"

namespace nybble::cuda {

struct DeviceStep;

// Consecutive places among the sorted pairs, all of one expert. A tile that is not used has no rows.
struct alignas(16) RowTile {
  int32_t expert = 0;
  int32_t first = 0;
  int32_t rows = 0;
};

struct DeviceRoutes {
  int32_t* choices = nullptr;  // by pair
  int32_t* pairs = nullptr;    // sorted by expert, with gaps
  float* weights = nullptr;    // by pair
  RowTile* tiles = nullptr;
  int tile_rows = 0;  // the most in a tile
  int max_tiles = 0;
};

// Later weights, of which a GEMM brings some into the L2 cache while it waits for the kernel before it.
struct Prefetch {
  static constexpr int kPieceBytes = 4096;

  const uint8_t* weights = nullptr;
  uint32_t pieces = 0;  // of all of them
  uint32_t bytes = 0;   // to bring
  uint32_t bytes_a_cycle = 1;
};

struct GemmArgs {
  const uint8_t* weights = nullptr;
  WeightLayout layout;
  int outputs = 0;
  Epilogue epilogue = Epilogue::kStore;
  Gating gating;
  // bf16, with zeros up to the end of the last tile; or narrower, up to that of the last two, with a stride in bytes.
  Matrix input;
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
  // For two GEMVs that share no data. The first lets the second start only once the kernel before both has ended, so
  // that the second need not wait for anything.
  bool is_beside_next = false;
  bool is_beside_last = false;
  Prefetch prefetch;

  constexpr bool has_byte_input() const { return input.type != Element::kBF16; }
};

// The rows that a block of the mma GEMM takes. For a single layer the row count picks the regime, and within it the
// widest tile that still fills the GPU. The two regimes add in different orders, so batch invariance keeps to one.
inline int rows_a_block(const Queue& queue, const GemmArgs& args) {
  if (args.routes.tiles != nullptr) return args.routes.tile_rows;
  const auto fills = [&](int outputs, int rows) {
    return 4 * ceil_div(args.outputs, outputs) * ceil_div(args.rows, rows) >= 3 * queue.multiprocessors;
  };
  if (queue.batch_invariant || args.rows > 128 || (args.rows > 32 && fills(128, 64)))
    return args.rows > 64 && fills(256, 128) ? 128 : 64;
  // The tile for two tokens is one strip wide, which cuts a wide layer into too many short blocks.
  if (args.rows == 2 && fills(64, 8)) return 8;
  return args.rows > 8 ? 16 : (args.rows > 2 ? 8 : 2);
}
inline bool takes_many_rows(const Queue& queue, const GemmArgs& args) { return rows_a_block(queue, args) >= 64; }

template <Element kElement>
cudaError_t launch_gemm_of(const Queue& queue, const GemmArgs& args);
// For many rows only, on the tensor cores of NarrowMma.
cudaError_t launch_fp8_gemm(const Queue& queue, const GemmArgs& args);
cudaError_t launch_scaled_gemm(const Queue& queue, const GemmArgs& args);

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

}  // namespace nybble::cuda
