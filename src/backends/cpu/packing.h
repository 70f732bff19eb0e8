#pragma once

// The weight layout of all linear kernels.
//
// Rows are interleaved in panels of four vectors, one row a lane, so a product needs no sum across lanes and a thread
// reads one unbroken stream. For each group of inputs a panel holds
//
//   scales [rows], in their stored type    zero points [rows], if stored    codes [units][rows]
//
// 4-bit zero points of two vectors share their bytes.
// A unit is 1, 2 or 4 bytes of one row's consecutive codes: as many as the kernel wants in a lane. Eight 4-bit codes
// fill a unit of 4 bytes, the first four in the low nibbles. 6-bit codes fill the low bits of three units, whose top
// two bits hold those of a fourth. Blocks of rows that share fp32 scales store one for each vector. In a gated layer
// the first half of a panel is gate rows and the second half their up rows. Missing rows, and inputs up to a multiple
// of 32, are zero bytes.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/linear.h"

namespace nybble::cpu {

inline constexpr int kPanelVectors = 4;
inline constexpr int kBlockInputs = 32;

struct PanelLayout {
  PanelLayout(const LinearProblem& problem, int lanes);

  size_t bytes() const { return panel_bytes * panels; }
  // Of a row of the stacked matrix, its panel times `rows` plus its place in that panel.
  int slot(int row) const;

  WeightFormat format;
  int rows;            // of a panel
  int columns;         // of the output that a panel gives: its rows, or half of them if gated
  int output_columns;  // of the layer
  int panels;
  int inputs;        // padded
  int group;         // inputs that share a header; all of them if the format has no groups
  int scale_rows;    // of a panel that share a stored scale: 1, or the lanes of a vector
  int zeros_at;      // in a header
  int header_bytes;  // scales and zero points
  int input_bytes;   // the codes of one input, over the rows of a panel
  size_t group_bytes;
  size_t panel_bytes;
};

// A sum becomes sum * scale + bias. Both are by slot, and empty if they would change nothing.
struct RowTerms {
  std::vector<float> scales;
  std::vector<float> bias;
};

// Fills `packed`, which must be zeroed, on the pool's threads.
RowTerms pack_weights(const LinearLayer& layer, const PanelLayout& layout, int unit_bytes, ThreadPool& pool,
                      uint8_t* packed);

// The first `inputs` weights of one row of unquantized weights.
void unpack_row(const PanelLayout& layout, int unit_bytes, const uint8_t* packed, int row, int inputs, float* values);

}  // namespace nybble::cpu
