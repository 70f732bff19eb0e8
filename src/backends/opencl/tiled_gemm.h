#pragma once

// The GEMMs for more than a few rows: which kernel and tile a batch gets, and the form in which that kernel reads its
// input. linear.cpp keeps one for each layer, and launches what it is handed.

#include "backends/opencl/context.h"
#include "backends/opencl/matrix_units.h"
#include "backends/opencl/strips.h"

namespace nybble::opencl {

// The most rows that a work-group of the GEMM for a few rows takes.
inline constexpr int kFewRows = 4;

struct GemmLaunch {
  Launcher& kernel;
  Tile tile;
  Rows input;
  int split_chunks;  // as in GemmArgs
};

class TiledGemm {
 public:
  // Without a `unit` it multiplies in fp32. `args` has all that is the same for every batch.
  TiledGemm(Context& context, const GroupedLinear& grouped, const StripLayout& layout, const GemmArgs& args,
            const MatrixInstance* unit);

  // From the largest.
  const std::vector<Tile>& tiles() const { return tiles_; }
  bool takes(int rows) const;

  // Takes the `wanted` tile if it is legal. Queues any conversion of the input.
  GemmLaunch prepare(int rows, Tile wanted, const Rows& input);
  // To follow a GEMM that has split its inputs.
  Launcher& add_splits() { return add_splits_; }

 private:
  Launcher kernel_for(Tile tile, const std::string& defines) const;
  bool converts_for(Tile tile) const;
  int converted_row_bytes() const;
  int wanted_waves() const;
  int split_chunks(int rows) const;
  size_t choose_tile(int rows) const;

  Context& context_;
  GemmArgs args_;
  const MatrixInstance* unit_;
  std::optional<Element> scaled_input_;  // if it runs on scaled MFMA
  std::vector<Tile> tiles_;
  std::vector<Launcher> kernels_;
  Launcher convert_;
  Launcher add_splits_;
};

}  // namespace nybble::opencl
