#pragma once

// Repacks weights on the host, from panels into the strips that the CUDA kernels read. linear.cpp calls it at load, and
// weight_layout.h describes the strips.

#include <array>

#include "backends/cuda/weight_layout.h"
#include "formats/weights.h"

namespace nybble::cuda {

// Where one row of a strip comes from. A row past the end of the matrix has no panel.
struct StripRow {
  const WeightPanel* panel = nullptr;
  int row = 0;
  RowTerms terms = {1, 0};
};

// Fills layout.strip_bytes at `strip`.
void pack_strip(const WeightLayout& layout, const std::array<StripRow, kStripRows>& rows, uint8_t* strip);

// For a packed strip of Scaling::kFolded: whether every block that is too small for E5M2 is all zeros.
bool folds_exactly(const WeightLayout& layout, const uint8_t* strip);

}  // namespace nybble::cuda
