// The GEMM for many rows on Ada's FP8 tensor cores, for E4M3 weights and activations with float scales. A stage is one
// tile of codes, which are operands as they are, and 64 bytes of each token in the order that byte_readers.cuh gives.

#include "backends/cuda/device/byte_readers.cuh"
#include "backends/cuda/device/gemm_many_rows.cuh"
#include "backends/cuda/device/narrow_mma.cuh"

namespace nybble::cuda {
namespace {

struct Fp8Mma {
  using Reader = TileReader<Element::kE4M3, Scaling::kGroup64>;
  static constexpr int kTiles = 1;
  static constexpr int kRowBytes = kTileInputs;
  static constexpr int kTilesAScale = kByteStepInputs / kTileInputs;
  static constexpr float kSumFactor = 1;

  // These tensor cores keep only 14 bits of a sum, so each tile's moves to fp32, with the scales of both sides.
  template <int kSize>
  static NYBBLE_DEVICE void multiply(const GemmArgs& args, const WarpStage<Fp8Mma>& stage,
                                     float4 (&sums)[kSize][2 * kSize], const auto& fetch_next) {
    uint4 weights[kSize][2];
    float2 of_rows[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
#pragma unroll
      for (int step = 0; step < 2; ++step)
        weights[i][step] = reinterpret_cast<const uint4*>(stage.codes(i))[step * kWarp + stage.lane];
      of_rows[i] = BlockByteReader::row_scales(stage.record(i), stage.lane);
    }
#pragma unroll
    for (int j = 0; j < 2 * kSize; ++j) {
      const uint4 tokens = stage.eight_tokens(j);
      const float2 of_tokens = args.group_scales == nullptr
                                   ? float2{1, 1}
                                   : reinterpret_cast<const float2*>(stage.token_scales)[4 * j + stage.lane % 4];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        float4 part = {};
        multiply_add_fp8(part, weights[i][0], {tokens.x, tokens.y});
        multiply_add_fp8(part, weights[i][1], {tokens.z, tokens.w});
        add_scaled(sums[i][j], part, of_rows[i], of_tokens);
      }
      if (j == 0) fetch_next();
    }
  }
};

}  // namespace

cudaError_t launch_fp8_gemm(const Queue& queue, const GemmArgs& args) { return launch_many_rows<Fp8Mma>(queue, args); }

}  // namespace nybble::cuda
