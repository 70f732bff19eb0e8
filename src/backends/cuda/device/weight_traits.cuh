#pragma once

// How a lane turns its share of a tile, in shared memory, into bf16 operands. weight_layout.h has the layout. Each GEMM
// and GEMV kernel is a template over these readers.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/weight_layout.h"

namespace nybble::cuda {

// Codec<E>::decode gives the four registers of one operand, unscaled, from the lane's bit_width(E) words of the tile.
template <Element kElement>
struct Codec;

template <>
struct Codec<Element::kBF16> {
  static NYBBLE_DEVICE uint4 decode(const uint32_t* words, int step) {
    return {words[4 * step], words[4 * step + 1], words[4 * step + 2], words[4 * step + 3]};
  }
};

// A nibble under the bits of 128 reads as 128 + code.
template <>
struct Codec<Element::kInt4> {
  static NYBBLE_DEVICE uint4 decode(const uint32_t* words, int step) {
    const auto pair = [&](int shift) { return mask_or(words[step] >> shift, 0x000F000F, 0x43004300); };
    return {pair(0), pair(4), pair(8), pair(12)};
  }
  // One of two zero points, twice, as a code would read.
  static NYBBLE_DEVICE uint32_t zero(uint32_t bytes, int odd) {
    return __byte_perm(bytes, 0x43, odd ? 0x4141 : 0x4040);
  }
};

// Signed bytes: 128 plus the low seven bits, less 128 or 256 by the sign.
template <>
struct Codec<Element::kInt8> {
  static NYBBLE_DEVICE uint32_t pair(uint32_t bits) {
    return subtract_pairs(mask_or(bits, 0x007F007F, 0x43004300), mask_or(bits, 0x00800080, 0x43004300));
  }
  static NYBBLE_DEVICE uint4 decode(const uint32_t* words, int step) {
    const uint32_t* own = words + 2 * step;
    return {pair(own[0]), pair(own[1]), pair(own[0] >> 8), pair(own[1] >> 8)};
  }
  static NYBBLE_DEVICE uint32_t zero(uint32_t bytes, int odd) {
    return pair(__byte_perm(bytes ^ 0x8080, 0, odd ? 0x1111 : 0));
  }
};

// Three pairs need a shift and a mask at most. The fourth is gathered from the bits that they leave.
template <>
struct Codec<Element::kE2M1> {
  static NYBBLE_DEVICE uint4 decode(const uint32_t* words, int step) {
    constexpr uint32_t kMask = 0x81C081C0;
    const uint32_t w = words[step];
    const uint32_t scattered = mask_or(w << 1, 0x80008000, mask_or(w >> 5, 0x01000100, (w >> 4) & 0x00C000C0));
    return {w & kMask, (w << 3) & kMask, (w << 6) & kMask, scattered};
  }
};

// E2M1 as plain nibbles. The signs of a byte's two nibbles move by one distance, and their other bits by another.
NYBBLE_DEVICE uint4 decode_nibbles(const uint32_t* words, int step) {
  constexpr uint32_t kMask = 0x81C081C0;
  const auto spread = [&](uint32_t w) {
    return step % 2 != 0 ? select_bits(0x88008800, w, w >> 6) : select_bits(0x88008800, w << 8, w << 2);
  };
  const uint32_t even = spread(words[step / 2 * 2]);
  const uint32_t odd = spread(words[step / 2 * 2 + 1]);
  return {(even << 4) & kMask, (odd << 4) & kMask, even & kMask, odd & kMask};
}

// Four bits stand where E2M1 has its own, and decode the same way. The other two come from the last two words.
template <Element kElement>
  requires(bit_width(kElement) == 6)
struct Codec<kElement> {
  static NYBBLE_DEVICE uint4 decode(const uint32_t* words, int step) {
    const uint4 four = Codec<Element::kE2M1>::decode(words, step);
    const auto pair = [&](int i, uint32_t others) {
      const int shift = extra_bits_shift(kElement, step % 2 * 4 + i);
      const uint32_t word = words[4 + step / 2];
      return mask_or(shift < 0 ? word << -shift : word >> shift, extra_bits_mask(kElement), others);
    };
    return {pair(0, four.x), pair(1, four.y), pair(2, four.z), pair(3, four.w)};
  }
};

template <Element kElement>
  requires(kElement == Element::kE4M3 || kElement == Element::kE5M2)
struct Codec<kElement> {
  static NYBBLE_DEVICE uint4 decode(const uint32_t* words, int step) {
    constexpr int kShift = 1 + minifloat(kElement).mantissa_bits;
    const auto high_bytes = [](uint32_t bits) {
      return mask_or(bits, 0x80008000, (bits >> kShift) & (0x7F007F00 >> kShift));
    };
    const uint32_t* own = words + 2 * step;
    return {high_bytes(own[0] << 8), high_bytes(own[1] << 8), high_bytes(own[0]), high_bytes(own[1])};
  }
};

template <Element kElement, Scaling kScaling>
class TileReader {
 public:
  static constexpr Element kOperand = Element::kBF16;
  static constexpr int kBits = bit_width(kElement);
  static constexpr int kCodeBytes = tile_bytes(kElement);
  static constexpr int kRecordBytes = record_bytes(kElement, kScaling, is_integer(kElement));
  static constexpr int kBytes = kCodeBytes + kRecordBytes;

  // A lane's part in copying runs of up to kRun tiles. Each tile, with its record behind it, takes kBytes.
  template <int kRun>
  class Fetcher {
   public:
    NYBBLE_DEVICE Fetcher(const WeightLayout& layout, int lane)
        : inverse_(1.0F / layout.tiles_per_record),
          lane_at_(16 * lane),
          record_tile_(lane % kRecordLanes * 16 < layout.record_bytes ? lane / kRecordLanes : kRun),
          record_at_(lane % kRecordLanes * 16) {}

    NYBBLE_DEVICE void fetch(const WeightLayout& layout, const uint8_t* strip, int first, int count,
                             uint32_t to) const {
      const uint8_t* codes = strip + (first * kCodeBytes + lane_at_);
#pragma unroll
      for (int tile = 0; tile < kRun; ++tile) {
#pragma unroll
        for (int at = 0; at < kCodeBytes; at += 16 * kWarp) {
          const bool inside = at + 16 * kWarp <= kCodeBytes || at + lane_at_ < kCodeBytes;
          if (inside && (tile == 0 || tile < count))
            copy_async(to + lane_at_ + tile * kBytes + at, codes + tile * kCodeBytes + at);
        }
      }
      if (kRecordBytes == 0 || record_tile_ >= count) return;
      // Integer division is slow.
      const int record = kScaling == Scaling::kGroup64 ? __float2int_rz((first + record_tile_ + 0.5F) * inverse_)
                                                       : first + record_tile_;
      copy_async(to + record_tile_ * kBytes + kCodeBytes + record_at_,
                 strip + (layout.records_at + record * layout.record_bytes + record_at_));
    }

   private:
    static constexpr int kRecordLanes = kWarp / kRun;
    static_assert(kRecordBytes <= 16 * kRecordLanes);

    float inverse_;
    int lane_at_;
    int record_tile_;
    int record_at_;
  };

  NYBBLE_DEVICE void load(const uint8_t* tile, bool zero_points, int lane) {
    load(tile, tile + kCodeBytes, zero_points, lane);
  }

  NYBBLE_DEVICE void load(const uint8_t* tile, const uint8_t* record, bool zero_points, int lane) {
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      *reinterpret_cast<uint4*>(&words_[4 * i]) = reinterpret_cast<const uint4*>(tile)[i * kWarp + lane];
    if constexpr (kBits == 6)
      *reinterpret_cast<uint2*>(&words_[4]) = reinterpret_cast<const uint2*>(tile + 16 * kWarp)[lane];
    if constexpr (kScaling == Scaling::kNv) {
      const uint2 rows = reinterpret_cast<const uint2*>(record)[lane / 4];
      scales_[0] = rows.x;
      scales_[1] = rows.y;
    } else if constexpr (kScaling != Scaling::kNone) {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        scales_[i] = reinterpret_cast<const uint32_t*>(record + i * 2 * kStripRows)[lane / 4];
        if constexpr (is_integer(kElement)) {
          const auto* zeros =
              reinterpret_cast<const uint16_t*>(record + zeros_at(kScaling) + i * kBits / 8 * kStripRows);
          zeros_[i] = !zero_points                ? 0x0101 * middle_code(kElement)
                      : kGroups > 1 && kBits == 4 ? zeros[lane / 4] >> (i % 2 * 4) & 0x0F0F
                                                  : zeros[lane / 4];
        }
      }
    }
  }

  // Inputs 16 * step .. 16 * step + 15 of the tile. x and z belong to the lane's even row, y and w to its odd one.
  NYBBLE_DEVICE uint4 operand(int step) const {
    const uint4 pairs = codes(step);
    return {scaled(pairs.x, step, 0), scaled(pairs.y, step, 1), scaled(pairs.z, step, 0), scaled(pairs.w, step, 1)};
  }

  // The same with no scale or zero point.
  NYBBLE_DEVICE uint4 codes(int step) const {
    return kScaling == Scaling::kFolded ? decode_nibbles(words_, step) : Codec<kElement>::decode(words_, step);
  }
  // What operand() would have summed to over a tile of integers in one group, from the sums of codes() and of the
  // inputs.
  NYBBLE_DEVICE float scaled_sum(float sum, float inputs, int odd) const {
    return fmaf(-decode_bf16(Codec<kElement>::zero(zeros_[0], odd)), inputs, sum) * decode_bf16(scales_[0] >> 16 * odd);
  }

 private:
  static constexpr int kGroups = groups_in_record(kScaling);

  NYBBLE_DEVICE uint32_t scaled(uint32_t pair, int step, int odd) const {
    if constexpr (kScaling == Scaling::kNone) {
      return pair;
    } else if constexpr (kScaling == Scaling::kMx || kScaling == Scaling::kFolded) {
      return multiply_pairs(pair, spread_half((step < 2 ? scales_[0] << 7 : scales_[0] >> 1) & 0x7F807F80, odd));
    } else if constexpr (kScaling == Scaling::kNv) {
      return multiply_pairs(pair,
                            __byte_perm(scales_[odd], 0, 0x4040 + 0x0101 * step) * 16 + 0x00010001 * kNvScaleBase);
    } else {
      const int group = step * kGroups / 4;
      // The zero point comes off first, which is exact; one fused multiply-add would not be.
      if constexpr (is_integer(kElement)) pair = subtract_pairs(pair, Codec<kElement>::zero(zeros_[group], odd));
      return multiply_pairs(pair, spread_half(scales_[group], odd));
    }
  }

  alignas(16) uint32_t words_[kBits];
  uint32_t scales_[kGroups];
  uint32_t zeros_[kGroups];
};

// Calls `launch` with the reader of a layout of this element as its template argument.
template <Element kElement, size_t kRow = 0>
cudaError_t with_reader(const WeightLayout& layout, const auto& launch) {
  if constexpr (kRow == kDecoders.size()) {
    return cudaErrorInvalidValue;
  } else {
    constexpr Decoder kDecoder = kDecoders[kRow];
    if constexpr (kDecoder.element == kElement) {
      if (layout.scaling == kDecoder.scaling)
        return launch.template operator()<TileReader<kElement, kDecoder.scaling>>();
    }
    return with_reader<kElement, kRow + 1>(layout, launch);
  }
}

}  // namespace nybble::cuda
