#pragma once

// The one layout of weights on a GPU.
//
// A strip is 16 rows of the matrix, and is contiguous: its tiles of codes, its scale records, then a RowTerms a row.
// A tile is 64 inputs of a strip: four A operands of mma.m16n8k16, each also one warp's share of a wgmma operand.
// It is stored as 16-byte vectors, [vector][lane], so that a lane loads its own fragments with no shuffle.
// Rows 2g and 2g + 1 take the operand's rows g and g + 8, which leaves two neighbouring outputs in one thread; in a
// gated layer they are a gate and its up. A record holds the scales of one tile, and may serve several in a row.

#include <cstddef>
#include <cstdint>
#include <optional>

#include "formats/scheme.h"

namespace nybble::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kTileInputs = 64;

// What multiplies a decoded element in registers, before the product.
enum class Scaling {
  kNone,     // nothing: the row's scale follows the sum
  kMx,       // a bf16 exponent byte for each row and 32 inputs: [row][half of the tile]
  kGroup64,  // bf16 scales, [group][row], for one group in a tile; then any zero points, [byte][row]
  kGroup32,  // for two groups, whose 4-bit zero points share a byte
};

// A sum becomes sum * scale + bias, in fp32.
struct RowTerms {
  float scale;
  float bias;
};

constexpr int tile_bytes(Element element) { return kStripRows * kTileInputs * bit_width(element) / 8; }
constexpr int groups_in_record(Scaling scaling) { return scaling == Scaling::kGroup32 ? 2 : 1; }
constexpr int zeros_at(Scaling scaling) { return groups_in_record(scaling) * kStripRows * 2; }
constexpr int record_bytes(Element element, Scaling scaling, bool zero_points) {
  if (scaling == Scaling::kNone) return 0;
  return zeros_at(scaling) +
         (zero_points ? kStripRows * ceil_div(groups_in_record(scaling) * bit_width(element), 8) : 0);
}

// A small float's bits go to the foot of a bf16's exponent, where they read as its value over 2 to this power.
constexpr int missing_exponent(Element element) { return 127 - minifloat(element).bias; }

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

}  // namespace nybble::cuda
