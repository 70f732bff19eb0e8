// The GEMM for many rows on the block-scaled tensor cores of sm_120, for MX or NVFP4 on both sides.
//
// Weights keep the layout of the bf16 GEMMs, which take the few rows, and a lane rearranges its share in registers. A
// stage has 64 bytes of each token: one tile as E4M3, or two as E2M1. On both sides the two halves of every 16 inputs
// alternate, which keeps each input within its block. A token has a word of scales for each tile.

#include "backends/cuda/device/gemm_many_rows.cuh"
#include "backends/cuda/device/narrow_mma.cuh"

namespace nybble::cuda {
namespace {

// The row whose scales a lane gives.
NYBBLE_DEVICE int scaled_row(int lane) { return lane / 4 * 2 + lane % 2; }

// The two E8M0 scales of a tile. A record makes up for the exponent that bf16 operands lack, and these do not.
NYBBLE_DEVICE uint32_t mx_scales(const uint8_t* record, int lane, Element operand) {
  return __vsubus4(reinterpret_cast<const uint16_t*>(record)[scaled_row(lane)], 0x0101 * missing_exponent(operand));
}

NYBBLE_DEVICE uint32_t nv_scales(const uint8_t* record, int lane) {
  const uint32_t bytes = reinterpret_cast<const uint32_t*>(record)[scaled_row(lane)];
  const auto scale = [&](int block) {
    return decode_bf16((bytes >> 8 * block & 0xFF) * 16 + kNvScaleBase) *
           power_of_two(kNvRowExponent - missing_exponent(Element::kE2M1));
  };
  return __byte_perm(encode_e4m3(scale(0), scale(1)), encode_e4m3(scale(2), scale(3)), 0x5410);
}

// Any MX weights but E5M2, against activations in E4M3, which holds every code of FP4 and FP6 too.
template <Element kElement>
struct Mx8Mma {
  using Reader = TileReader<kElement, Scaling::kMx>;
  static constexpr int kTiles = 1;
  static constexpr int kRowBytes = kTileInputs;
  static constexpr int kTilesAScale = 1;
  static constexpr float kSumFactor = 1;

  static NYBBLE_DEVICE uint4 operand(const uint8_t* codes, int block, int lane) {
    if (kElement == Element::kE4M3) return reinterpret_cast<const uint4*>(codes)[block * kWarp + lane];
    Reader reader;
    reader.load(codes, false, lane);
    // A code at the foot of E4M3's exponent lacks as much of its value as at the foot of a bf16's, but for the bias.
    const auto bytes = [](uint32_t first, uint32_t second) {
      const auto high_bytes = [](uint32_t pair) { return select_bits(0x80008000, pair, pair << 4); };
      return __byte_perm(high_bytes(first), high_bytes(second), 0x7351);
    };
    const uint4 low = reader.codes(2 * block);
    const uint4 high = reader.codes(2 * block + 1);
    return {bytes(low.x, low.z), bytes(low.y, low.w), bytes(high.x, high.z), bytes(high.y, high.w)};
  }

  template <int kSize>
  static NYBBLE_DEVICE void multiply(const GemmArgs& /*args*/, const WarpStage<Mx8Mma>& stage,
                                     float4 (&sums)[kSize][2 * kSize], const auto& fetch_next) {
    uint4 weights[kSize][2];
    uint32_t of_rows[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
#pragma unroll
      for (int block = 0; block < 2; ++block) weights[i][block] = operand(stage.codes(i), block, stage.lane);
      of_rows[i] = mx_scales(stage.record(i), stage.lane, Element::kE4M3);
    }
#pragma unroll
    for (int j = 0; j < 2 * kSize; ++j) {
      const uint4 tokens = stage.eight_tokens(j);
      const uint32_t of_tokens = stage.token_scales[8 * j + stage.lane / 4];
#pragma unroll
      for (int i = 0; i < 2 * kSize; ++i) {
        const int block = i / kSize;
        multiply_add_scaled<Element::kE4M3, kMxBlock>(sums[i % kSize][j], weights[i % kSize][block],
                                                      block ? uint2{tokens.z, tokens.w} : uint2{tokens.x, tokens.y},
                                                      of_rows[i % kSize] >> 8 * block, of_tokens >> 8 * block);
      }
      if (j == 0) fetch_next();
    }
  }
};

// MXFP4 or NVFP4 on both sides.
template <Scaling kScaling>
struct Fp4Mma {
  using Reader = TileReader<Element::kE2M1, kScaling>;
  static constexpr bool kIsNv = kScaling == Scaling::kNv;
  static constexpr int kTiles = 2;
  static constexpr int kRowBytes = kTileInputs;
  static constexpr int kTilesAScale = 1;
  static constexpr float kSumFactor = kIsNv ? 1.0F / (1 << kNvRowExponent) : 1;

  // A stored word has four of 16 inputs for both rows, and a register needs eight for one. So a lane reads the words
  // of two lanes.
  static NYBBLE_DEVICE uint4 operand(const uint8_t* codes, int lane) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(codes) + (lane / 4 * 4 + lane % 2 * 2) * 4 + lane % 4 / 2;
    const auto bytes = [](uint32_t low, uint32_t high) {
      return (low >> 6 & 0x00070007) | (low >> 12 & 0x00080008) | (high >> 2 & 0x00700070) | (high >> 8 & 0x00800080);
    };
    const auto rows = [&](int half) {
      const uint4 one = Codec<Element::kE2M1>::decode(words, 2 * half);
      const uint4 other = Codec<Element::kE2M1>::decode(words + 4, 2 * half);
      return uint2{__byte_perm(bytes(one.x, one.z), bytes(other.x, other.z), 0x6420),
                   __byte_perm(bytes(one.y, one.w), bytes(other.y, other.w), 0x6420)};
    };
    const uint2 low = rows(0);
    const uint2 high = rows(1);
    return {low.x, low.y, high.x, high.y};
  }

  template <int kSize>
  static NYBBLE_DEVICE void multiply(const GemmArgs& /*args*/, const WarpStage<Fp4Mma>& stage,
                                     float4 (&sums)[kSize][2 * kSize], const auto& fetch_next) {
    uint4 tokens[2 * kSize];
#pragma unroll
    for (int j = 0; j < 2 * kSize; ++j) tokens[j] = stage.eight_tokens(j);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile >= stage.tiles) break;
      uint32_t of_tokens[2 * kSize];
#pragma unroll
      for (int j = 0; j < 2 * kSize; ++j) of_tokens[j] = stage.token_scales[tile * 32 * kSize + 8 * j + stage.lane / 4];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const uint4 weights = operand(stage.codes(i, tile), stage.lane);
        const uint8_t* record = stage.record(i, tile);
        const uint32_t of_rows = kIsNv ? nv_scales(record, stage.lane) : mx_scales(record, stage.lane, Element::kE2M1);
#pragma unroll
        for (int j = 0; j < 2 * kSize; ++j) {
          multiply_add_scaled<Element::kE2M1, kIsNv ? kNvBlock : kMxBlock>(
              sums[i][j], weights, tile ? uint2{tokens[j].z, tokens[j].w} : uint2{tokens[j].x, tokens[j].y}, of_rows,
              of_tokens[j]);
        }
        if (tile == 0 && i == 0) fetch_next();
      }
    }
  }
};

}  // namespace

cudaError_t launch_scaled_gemm(const Queue& queue, const GemmArgs& args) {
  using enum Element;
  if (args.layout.scaling == Scaling::kNv) return launch_many_rows<Fp4Mma<Scaling::kNv>>(queue, args);
  if (args.input.type == kE2M1) return launch_many_rows<Fp4Mma<Scaling::kMx>>(queue, args);
  if (args.layout.element == kE2M1) return launch_many_rows<Mx8Mma<kE2M1>>(queue, args);
  if (args.layout.element == kE2M3) return launch_many_rows<Mx8Mma<kE2M3>>(queue, args);
  if (args.layout.element == kE3M2) return launch_many_rows<Mx8Mma<kE3M2>>(queue, args);
  return launch_many_rows<Mx8Mma<kE4M3>>(queue, args);
}

}  // namespace nybble::cuda
