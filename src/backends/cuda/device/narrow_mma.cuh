#pragma once

// The forms of mma.sync with operands of 8 and 4 bits: Ada's FP8, and the block-scaled ones of sm_120.
//
// With n elements in a register, lane 4g + t holds rows g (x, z) and g + 8 (y, w) of A, and column g of B, from input
// nt on and from nt + 4n on. Sums lie as in bf16. A word of scales has a byte for each block. Lanes 4g and 4g + 1 give
// those of A's rows g and g + 8, and lane 4g that of B's column g.
//
// Hopper has no block-scaled form. There a model of it runs, so that an H100 can test everything around it.

#include "backends/cuda/device/primitives.cuh"

namespace nybble::cuda {

#define NYBBLE_MMA_OPERANDS "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"

// sums (16 x 8) += a (16 x 32) times b (32 x 8), in E4M3.
NYBBLE_DEVICE void multiply_add_fp8(float4& sums, const uint4& a, const uint2& b) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 " NYBBLE_MMA_OPERANDS ";"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

template <Element kElement, int kBlock>
__device__ __noinline__ float4 model_of_scaled_mma(float4 sums, uint4 a, uint2 b, uint32_t a_scales,
                                                   uint32_t b_scales) {
  constexpr int kBits = bit_width(kElement);
  constexpr int kInRegister = 32 / kBits;
  const int row_lane = threadIdx.x % kWarp / 4 * 4;
  const int column_lane = threadIdx.x % 4 * 8;
  const auto of_lane = [](uint32_t word, int lane) { return __shfl_sync(kAllLanes, word, lane); };
#pragma unroll 1
  for (int run = 0; run < 8; ++run) {
    const auto scale = [&](uint32_t scales, int lane) {
      const uint32_t byte = of_lane(scales, lane) >> run * kInRegister / kBlock * 8 & 0xFF;
      return kBlock == kNvBlock ? decode(Element::kE4M3, byte) : decode_e8m0(byte);
    };
    const auto product = [&](int row, int column) {
      const uint32_t of_a = of_lane(run < 4 ? (row ? a.y : a.x) : (row ? a.w : a.z), row_lane + run % 4);
      const uint32_t of_b = of_lane(run < 4 ? b.x : b.y, column_lane + 4 * column + run % 4);
      constexpr uint32_t kMask = (1 << kBits) - 1;
      float sum = 0;
#pragma unroll 1
      for (int at = 0; at < 32; at += kBits)
        sum += decode(kElement, of_a >> at & kMask) * decode(kElement, of_b >> at & kMask);
      return sum * scale(a_scales, row_lane + row) * scale(b_scales, column_lane + 4 * column);
    };
    sums += {product(0, 0), product(0, 1), product(1, 0), product(1, 1)};
  }
  return sums;
}

// 32 inputs of E4M3 or 64 of E2M1. Blocks of 32 have E8M0 scales, and those of 16 E4M3 ones.
template <Element kElement, int kBlock>
NYBBLE_DEVICE void multiply_add_scaled(float4& sums, const uint4& a, const uint2& b, uint32_t a_scales,
                                       uint32_t b_scales) {
#if __CUDA_ARCH__ == 900
  sums = model_of_scaled_mma<kElement, kBlock>(sums, a, b, a_scales, b_scales);
#else
#define NYBBLE_SCALED_MMA(form)                                                      \
  asm("mma.sync.aligned." form " " NYBBLE_MMA_OPERANDS ", %10, {0, 0}, %11, {0, 0};" \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales))
  if constexpr (kElement == Element::kE4M3) {
    NYBBLE_SCALED_MMA("m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0");
  } else if constexpr (kBlock == kMxBlock) {
    NYBBLE_SCALED_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0");
  } else {
    NYBBLE_SCALED_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3");
  }
#undef NYBBLE_SCALED_MMA
#endif
}

#undef NYBBLE_MMA_OPERANDS

}  // namespace nybble::cuda
