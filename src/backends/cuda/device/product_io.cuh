#pragma once

// The two ends of a product: activations in, and results out. Weights are operand A and tokens operand B, so that few
// tokens waste little.

#include "backends/cuda/device/primitives.cuh"

namespace nybble::cuda {

// A token's share of one tile.
inline constexpr int kTokenBytes = 2 * kTileInputs;

// Finishes the outputs 2g and 2g + 1 of a strip, which lanes 4g .. 4g + 3 hold.
class OutputPair {
 public:
  NYBBLE_DEVICE OutputPair(const ProductArgs& args, int strip, int lane) : first_(strip * kStripRows + lane / 4 * 2) {
    if (first_ >= args.outputs) return;
    const uint8_t* terms = args.weights + static_cast<size_t>(strip) * args.layout.strip_bytes + args.layout.terms_at;
    terms_ = __ldg(reinterpret_cast<const float4*>(terms) + lane / 4);
  }

  // What a token adds to its sums: its scale in x, and in y and z the outputs so far. Loading it early hides the wait.
  NYBBLE_DEVICE float3 read(const ProductArgs& args, int token) const {
    float3 before = {args.input_scale, 0, 0};
    if (token >= args.rows || first_ >= args.outputs) return before;
    if (args.token_scales != nullptr) before.x = args.token_scales[token];
    if (args.epilogue == Epilogue::kAccumulate) {
      // Rows are padded, so the second value exists even where it is no output.
      const float2 pair = *reinterpret_cast<const float2*>(args.output.row<float>(token) + first_);
      before.y = pair.x;
      before.z = pair.y;
    }
    return before;
  }

  NYBBLE_DEVICE void write(const ProductArgs& args, int token, float3 before, float even, float odd) const {
    if (token >= args.rows || first_ >= args.outputs) return;
    even = __fadd_rn(fmaf(even, __fmul_rn(terms_.x, before.x), terms_.y), before.y);
    odd = __fadd_rn(fmaf(odd, __fmul_rn(terms_.z, before.x), terms_.w), before.z);
    const bool wide = args.output.type == Element::kF32;
    const bool gates = args.epilogue == Epilogue::kGated;
    if (gates || first_ + 1 == args.outputs) {
      const float value = gates ? gated(even, odd) : even;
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

// Blocks that share weights run side by side, in x. A large vocabulary has more blocks of rows than y can count.
inline dim3 product_grid(int token_blocks, int row_blocks) {
  const int layers = ceil_div(row_blocks, 65535);
  return dim3(token_blocks, ceil_div(row_blocks, layers), layers);
}
NYBBLE_DEVICE int row_block() { return blockIdx.z * gridDim.y + blockIdx.y; }

// A block's last strips may lie past the matrix. They read the last one again, and write nothing.
NYBBLE_DEVICE const uint8_t* strip_at(const ProductArgs& args, int strip) {
  return args.weights + static_cast<size_t>(min(strip, (args.outputs - 1) / kStripRows)) * args.layout.strip_bytes;
}

}  // namespace nybble::cuda
