#pragma once

// The one layout of weights on a GPU.
//
// A strip is 16 rows of the matrix, and is contiguous: its tiles of codes, its scale records, then a RowTerms a row.
// A tile is 64 inputs of a strip: four A operands of mma.m16n8k16, each also one warp's share of a wgmma operand.
// It is stored as 16-byte vectors, [vector][lane], so that a lane loads its own fragments with no shuffle. A 6-bit
// tile is a vector a lane of four of the bits, then 8 bytes a lane of the other two.
// Rows 2g and 2g + 1 take the operand's rows g and g + 8, which leaves two neighbouring outputs in one thread; in a
// gated layer they are a gate and its up. A record holds the scales of one tile, and may serve several in a row.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "formats/scheme.h"

namespace nybble::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kTileInputs = 64;
inline constexpr int kByteStepInputs = 2 * kTileInputs;

// What multiplies a decoded element in registers, before the GEMM.
enum class Scaling {
  kNone,     // nothing: the row's scale follows the sum
  kMx,       // a bf16 exponent byte for each row and 32 inputs: [row][half of the tile]
  kFolded,   // the same for E2M1 as plain nibbles, a word for each of a lane's blocks: [half of the tile][row]
  kNv,       // a byte for each row and 16 inputs, [row][quarter]: bits 4 to 11 of a bf16 that starts as kNvScaleBase
  kGroup64,  // bf16 scales, [group][row], for one group in a tile; then any zero points, [byte][row]
  kGroup32,  // for two groups, whose 4-bit zero points share a byte
  kGroup16,  // for four
};

inline constexpr uint32_t kNvScaleBase = 0x7000;
// Under Scaling::kNv the row's scale has this much of the exponent, which the records have no room for.
inline constexpr int kNvRowExponent = 8;
// Under Scaling::kFolded a row's largest byte is 254, and E5M2 holds its blocks exactly down to this one.
inline constexpr int kLeastFoldedScale = 228;

struct Decoder {
  Element element;
  Scaling scaling;
};

// The GEMMs that are built. A format gets the first that can hold it.
inline constexpr auto kDecoders = std::to_array<Decoder>({
    {Element::kBF16, Scaling::kNone},
    {Element::kE2M1, Scaling::kMx},
    {Element::kE2M1, Scaling::kFolded},
    {Element::kE2M1, Scaling::kNv},
    {Element::kE2M3, Scaling::kMx},
    {Element::kE3M2, Scaling::kMx},
    {Element::kE4M3, Scaling::kMx},
    {Element::kE4M3, Scaling::kGroup64},
    {Element::kE4M3, Scaling::kGroup32},
    {Element::kE5M2, Scaling::kMx},
    {Element::kE5M2, Scaling::kGroup64},
    {Element::kInt4, Scaling::kGroup64},
    {Element::kInt4, Scaling::kGroup32},
    {Element::kInt4, Scaling::kGroup16},
    {Element::kInt8, Scaling::kNone},
    {Element::kInt8, Scaling::kGroup64},
    {Element::kInt8, Scaling::kGroup32},
    {Element::kInt8, Scaling::kGroup16},
});

// A sum becomes sum * scale + bias, in fp32.
struct RowTerms {
  float scale;
  float bias;
};

constexpr int tile_bytes(Element element) { return kStripRows * kTileInputs * bit_width(element) / 8; }
// Pairs of bytes that a row has in a record, before any zero points.
constexpr int groups_in_record(Scaling scaling) {
  return scaling == Scaling::kGroup16 ? 4 : (scaling == Scaling::kGroup32 || scaling == Scaling::kNv ? 2 : 1);
}
constexpr int zeros_at(Scaling scaling) { return groups_in_record(scaling) * kStripRows * 2; }
constexpr int record_bytes(Element element, Scaling scaling, bool zero_points) {
  if (scaling == Scaling::kNone) return 0;
  return zeros_at(scaling) +
         (zero_points ? kStripRows * ceil_div(groups_in_record(scaling) * bit_width(element), 8) : 0);
}

// A small float's bits go to the foot of a bf16's exponent, where they read as its value over 2 to this power.
constexpr int missing_exponent(Element element) { return 127 - minifloat(element).bias; }

// The bits of a pair of bf16 that a 6-bit float has and E2M1 lacks, and how far up each of eight pairs stores them.
constexpr uint32_t extra_bits_mask(Element element) { return element == Element::kE2M3 ? 0x00300030 : 0x02200220; }
constexpr int extra_bits_shift(Element element, int pair) {
  return element == Element::kE2M3 ? 2 * pair - 4 : pair / 4 * 8 + pair % 4 - 5;
}

struct WeightLayout {
  Element element = Element::kBF16;
  Scaling scaling = Scaling::kNone;
  bool zero_points = false;
  int tiles = 0;  // in a strip
  int tiles_per_record = 1;
  int record_bytes = 0;
  int records_at = 0;
  int terms_at = 0;
  int strip_bytes = 0;

  size_t bytes(int rows) const { return static_cast<size_t>(strip_bytes) * ceil_div(rows, kStripRows); }
};

// Nothing if no kernel reads this format. All wide floats are stored as bf16.
std::optional<WeightLayout> layout_for(const WeightFormat& format, int inputs);

constexpr bool is_mx(const ActivationRounding& rounding) {
  return is_power_of_two_rule(rounding.rule) && rounding.group == kMxBlock;
}

constexpr bool is_nvfp4(const ActivationRounding& rounding) {
  return rounding.rule > ScaleRule::kStatic && rounding.element == Element::kE2M1 && rounding.group == kNvBlock;
}

// Whether FP8 activations have a float scale for each step of the 8-bit GEMMs.
constexpr bool has_step_scales(const ActivationRounding& rounding) {
  return rounding.element == Element::kE4M3 &&
         (rounding.rule == ScaleRule::kAbsMax || rounding.rule == ScaleRule::kRceil) &&
         rounding.group == kByteStepInputs;
}

// Whether both sides of a GEMM fit the 8-bit tensor cores. MXFP4 weights must also turn out to fold.
bool fits_fp8_gemm(const Scheme& scheme, int inputs);

// The forms of mma.sync with operands of 8 bits or fewer: Ada's, and the block-scaled one of sm_120.
enum class NarrowMma { kFp8, kScaled };

std::string_view to_string(NarrowMma mma);
// Hopper and sm_100 have neither: they turn FP8 mma.sync into fp16.
bool has_narrow_mma(int compute_capability, NarrowMma mma);
// The element in which it takes a scheme's activations, or nothing if it cannot multiply that scheme.
std::optional<Element> narrow_input(NarrowMma mma, const Scheme& scheme, int inputs);

}  // namespace nybble::cuda
