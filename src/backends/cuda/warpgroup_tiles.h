#pragma once

// How the wgmma GEMM is cut up: its tiles, its segments of K, and the rows that an expert's tile takes. The host picks
// by these, and the kernel and the GEMV follow them.

#include <array>
#include <vector>

#include "backends/cuda/weight_layout.h"
#include "ops/routing.h"
#include "ops/tiles.h"

namespace nybble::cuda {

inline constexpr auto kWarpgroupTiles = std::to_array<Tile>(
    {{128, 16}, {256, 16}, {128, 32}, {256, 32}, {128, 64}, {256, 64}, {128, 128}, {256, 128}, {256, 160}, {256, 192}});

inline constexpr int kMaxFewRows = 16;
inline constexpr int kMaxClusterRows = 128;
inline constexpr int kMaxByteRows = 128;  // FP8 needs registers for two sets of sums
inline constexpr int kMaxSegments = 8;    // the largest cluster that every Hopper card has
inline constexpr int kLeastSegmentTiles = 4;

// Small tiles leave registers and shared memory for a second block, or for the next kernel.
constexpr int blocks_a_multiprocessor(Tile tile, bool bytes) {
  return (bytes ? tile.outputs == 128 && tile.rows <= 32 : tile.outputs * tile.rows <= 128 * 64) ? 2 : 1;
}

// From the fewest sizes of tile to the most.
enum class TensorCores { kMma, kByteWarpgroups, kWarpgroups };

// One call of a GEMM, as far as cutting it up goes.
struct GemmShape {
  int multiprocessors = 0;
  bool batch_invariant = false;
  WeightLayout layout;
  int outputs = 0;
  int rows = 0;
  int expert_rows = 0;  // the most in a tile that the router cut; 0 for a single layer
  bool bytes = false;   // on the 8-bit tensor cores
};

// Each segment of K is summed by the tensor cores from zero, and then the segments are added in order.
struct Segments {
  int count = 1;
  int starts[kMaxSegments + 1] = {};  // and the end; in steps of one tile, or of two for bytes

  bool operator==(const Segments&) const = default;
};

struct GemmCut {
  Tile tile;  // empty where mma.sync runs instead
  Segments segments;
  bool in_clusters = false;  // a block for each segment; if not, a block takes them in turn
};

// This decides the order of the sums. So it never follows a stored tile, nor the rows under batch invariance.
Segments segments_of(GemmShape shape);
bool takes_gemv(const GemmShape& shape);
std::vector<Tile> legal_tiles(const GemmShape& shape);
// With `wanted` if that is legal, or else the tile that should be fastest.
GemmCut choose_cut(const GemmShape& shape, Tile wanted);

// The rows of the router's tiles, which pick the regime of the experts' GEMMs.
int expert_tile_rows(const RoutingRule& rule, int tokens, bool batch_invariant, TensorCores cores);
int max_expert_tiles(const RoutingRule& rule, int tokens, int tile_rows);

}  // namespace nybble::cuda
