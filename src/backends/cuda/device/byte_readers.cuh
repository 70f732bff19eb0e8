#pragma once

// How a lane turns its share of two tiles into operands of the 8-bit tensor cores, one for each 32 inputs.
//
// A lane holds other inputs than these operands want, but the same ones for every row. So the weights stay where they
// are, and the prologue reorders the tokens: the two halves of every 16 inputs alternate.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/weight_layout.h"

namespace nybble::cuda {

// Adds an FP8 operand's sums to those in fp32, with the scales of a lane's two rows and two tokens.
NYBBLE_DEVICE void add_scaled(float4& sums, const float4& part, float2 of_rows, float2 of_tokens) {
  sums = {fmaf(part.x, of_rows.x * of_tokens.x, sums.x), fmaf(part.y, of_rows.x * of_tokens.y, sums.y),
          fmaf(part.z, of_rows.y * of_tokens.x, sums.z), fmaf(part.w, of_rows.y * of_tokens.y, sums.w)};
}

// E4M3 or int8 with a scale for the whole row. The codes are the operands.
template <Element kElement>
class ByteReader {
 public:
  static constexpr Element kOperand = kElement;
  static constexpr int kCodeBytes = 2 * tile_bytes(kElement);
  static constexpr int kRecordBytes = 0;
  static constexpr float kSumFactor = 1;

  NYBBLE_DEVICE void load(const uint8_t* tiles, const uint8_t* /*records*/, bool /*zero_points*/, int lane) {
#pragma unroll
    for (int step = 0; step < 4; ++step) words_[step] = reinterpret_cast<const uint4*>(tiles)[step * kWarp + lane];
  }

  NYBBLE_DEVICE uint4 operand(int step) const { return words_[step]; }

 private:
  uint4 words_[4];
};

// E4M3 with a scale for each row and step, against tokens that have one too.
class BlockByteReader : public ByteReader<Element::kE4M3> {
 public:
  static constexpr int kRecordBytes = record_bytes(Element::kE4M3, Scaling::kGroup64, false);

  // Of the lane's two rows. A record makes up for the exponent that bf16 operands lack, and these do not.
  static NYBBLE_DEVICE float2 row_scales(const uint8_t* record, int lane) {
    const uint32_t pair = reinterpret_cast<const uint32_t*>(record)[lane / 4];
    const float factor = power_of_two(-missing_exponent(Element::kE4M3));
    return {decode_bf16(pair) * factor, decode_bf16(pair >> 16) * factor};
  }
};

// MXFP4 as Scaling::kFolded. Each block's scale goes into a table of its eight magnitudes as E5M2.
template <>
class ByteReader<Element::kE2M1> {
 public:
  static constexpr Element kOperand = Element::kE5M2;
  static constexpr int kCodeBytes = 2 * tile_bytes(Element::kE2M1);
  static constexpr int kRecordBytes = 2 * record_bytes(Element::kE2M1, Scaling::kFolded, false);
  // The tables' values are this much off the bf16 operands, for which the row's scale was made.
  static constexpr float kSumFactor = 0x1p-12F;

  NYBBLE_DEVICE void load(const uint8_t* tiles, const uint8_t* records, bool /*zero_points*/, int lane) {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      words_[tile] = reinterpret_cast<const uint4*>(tiles)[tile * kWarp + lane];
      scales_[tile] = reinterpret_cast<const uint32_t*>(records + tile * kRecordBytes / 2)[lane / 4];
    }
  }

  NYBBLE_DEVICE uint4 operand(int step) const {
    const uint4& w = words_[step / 2];
    const uint2 even = fold(step % 2 ? w.z : w.x, __byte_perm(scales_[step / 2], 0, 0x4440 + step % 2));
    const uint2 odd = fold(step % 2 ? w.w : w.y, __byte_perm(scales_[step / 2], 0, 0x4442 + step % 2));
    return {even.x, odd.x, even.y, odd.y};
  }

 private:
  // __byte_perm would mask its selectors again.
  static NYBBLE_DEVICE uint32_t look_up(uint2 table, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(table.x), "r"(table.y), "r"(selectors));
    return bytes;
  }

  static NYBBLE_DEVICE uint2 fold(uint32_t nibbles, uint32_t scale) {
    const uint32_t exponent_of_half = scale - (kLeastFoldedScale - 1);
    const uint2 table = {exponent_of_half * 0x04040400 + 0x06040000, exponent_of_half * 0x04040404 + 0x0E0C0A08};
    const uint32_t magnitudes = nibbles & 0x77777777;
    const auto four = [&](uint32_t own_bytes, uint32_t own_signs) {
      return mask_or(__byte_perm(nibbles << 4, nibbles, own_signs), 0x80808080,
                     look_up(table, __byte_perm(magnitudes, 0, own_bytes)));
    };
    return {four(0x20, 0x6240), four(0x31, 0x7351)};
  }

  uint4 words_[2];
  uint32_t scales_[2];
};

}  // namespace nybble::cuda
