#pragma once

// The two ends of a GEMM: activations in, and results out. Weights are operand A and tokens operand B, so that few
// tokens waste little. All GEMM kernels share these.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/launches.h"

namespace nybble::cuda {

// A token's share of one tile.
inline constexpr int kTokenBytes = 2 * kTileInputs;

// What a block multiplies: consecutive tokens, or a tile of one expert's pairs; and some rows of the weights.
class BlockWork {
 public:
  NYBBLE_DEVICE BlockWork(const GemmArgs& args, int max_rows, int row_tile, int block_of_weights)
      : weight_block(block_of_weights) {
    if (args.routes.tiles == nullptr) {
      first_ = row_tile * max_rows;
      rows = min(max_rows, args.rows - first_);
      return;
    }
    if (!args.routes_are_old) wait_for_last_kernel();
    // Past the L1 cache, which may hold an earlier layer's routes.
    const int4 tile =
        __ldcg(reinterpret_cast<const int4*>(args.routes.tiles) + min(row_tile, args.routes.max_tiles - 1));
    member = args.member_of_expert == nullptr ? tile.x : __ldg(args.member_of_expert + tile.x);
    first_ = tile.y;
    rows = member < 0 || row_tile >= args.routes.max_tiles ? 0 : tile.z;
  }

  // This block's share of grid(), which folds a large grid into y and z. Blocks that read the same weights run side by
  // side for a single layer, and those that read the same pairs for experts, so that the L2 cache serves whichever is
  // read again.
  static NYBBLE_DEVICE BlockWork in_grid(const GemmArgs& args, int max_rows, int across = blockIdx.x) {
    const int folded = blockIdx.z * gridDim.y + blockIdx.y;
    const bool routed = args.routes.tiles != nullptr;
    return {args, max_rows, routed ? folded : across, routed ? across : folded};
  }

  static dim3 grid(const GemmArgs& args, int max_rows, int max_strips) {
    const int weight_blocks = ceil_div(args.outputs, max_strips * kStripRows);
    const bool routed = args.routes.tiles != nullptr;
    const int folded = routed ? args.routes.max_tiles : weight_blocks;
    const int layers = ceil_div(folded, 65535);
    return dim3(routed ? weight_blocks : ceil_div(args.rows, max_rows), ceil_div(folded, layers), layers);
  }

  // Of one of the block's rows; past the last, args.rows.
  NYBBLE_DEVICE int output_row(const GemmArgs& args, int row) const {
    if (row >= rows) return args.rows;
    return args.routes.tiles == nullptr ? first_ + row : __ldcg(args.routes.pairs + first_ + row);
  }
  // Where its input starts, in 16 bytes. Rows past the last repeat it.
  NYBBLE_DEVICE uint32_t input_at(const GemmArgs& args, int row) const {
    return input_row(args, output_row(args, min(row, rows - 1))) *
           static_cast<uint32_t>(args.input.stride / (args.has_byte_input() ? 16 : 8));
  }
  static NYBBLE_DEVICE int input_row(const GemmArgs& args, int output_row) {
    return args.pairs_an_input == 1 ? output_row : output_row / args.pairs_an_input;
  }

  // A block's last strips may lie past the matrix. They read the last one again, and write nothing.
  NYBBLE_DEVICE const uint8_t* strip_at(const GemmArgs& args, int strip) const {
    return args.weights + member * args.member_bytes +
           static_cast<size_t>(min(strip, (args.outputs - 1) / kStripRows)) * args.layout.strip_bytes;
  }

  int weight_block;
  int rows;
  int member = 0;

 private:
  int first_;
};

// Finishes the outputs 2g and 2g + 1 of a strip, which lanes 4g .. 4g + 3 hold.
class OutputPair {
 public:
  NYBBLE_DEVICE OutputPair(const GemmArgs& args, const BlockWork& work, int strip, int lane)
      : first_(strip * kStripRows + lane / 4 * 2) {
    if (first_ >= args.outputs) return;
    const uint8_t* terms = work.strip_at(args, strip) + args.layout.terms_at;
    terms_ = __ldg(reinterpret_cast<const float4*>(terms) + lane / 4);
  }

  // What a token adds to its sums: its scale in x, and in y and z the outputs so far. Loading it early hides the wait.
  NYBBLE_DEVICE float3 read(const GemmArgs& args, int token) const {
    float3 before = {1, 0, 0};
    if (token >= args.rows || first_ >= args.outputs) return before;
    if (args.token_scales != nullptr) before.x = args.token_scales[BlockWork::input_row(args, token)];
    if (args.epilogue == Epilogue::kAccumulate) {
      // Rows are padded, so the second value exists even where it is no output.
      const float2 pair = *reinterpret_cast<const float2*>(args.output.row<float>(token) + first_);
      before.y = pair.x;
      before.z = pair.y;
    }
    return before;
  }

  NYBBLE_DEVICE void write(const GemmArgs& args, int token, float3 before, float even, float odd) const {
    if (token >= args.rows || first_ >= args.outputs) return;
    even = __fadd_rn(fmaf(even, __fmul_rn(terms_.x, before.x), terms_.y), before.y);
    odd = __fadd_rn(fmaf(odd, __fmul_rn(terms_.z, before.x), terms_.w), before.z);
    const bool wide = args.output.type == Element::kF32;
    const bool gates = args.epilogue == Epilogue::kGated;
    if (gates || first_ + 1 == args.outputs) {
      const float value = gates ? gated(args.gating, even, odd) : even;
      const int column = gates ? first_ / 2 : first_;
      if (wide) {
        args.output.row<float>(token)[column] = value;
      } else {
        args.output.row<uint16_t>(token)[column] = to_bf16(value);
      }
    } else if (wide) {
      *reinterpret_cast<float2*>(args.output.row<float>(token) + first_) = {even, odd};
    } else {
      *reinterpret_cast<uint32_t*>(args.output.row<uint16_t>(token) + first_) = make_pair(even, odd);
    }
  }

 private:
  int first_;
  float4 terms_ = {};  // two RowTerms
};

}  // namespace nybble::cuda
