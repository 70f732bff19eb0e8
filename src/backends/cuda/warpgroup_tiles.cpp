#include "backends/cuda/warpgroup_tiles.h"

#include <algorithm>
#include <cmath>

namespace nybble::cuda {
namespace {

// How many blocks run at a time. A cluster stays within a group of about 16 multiprocessors.
int slots_for(int multiprocessors, int blocks_each, int splits) {
  constexpr int kGroup = 16;
  if (splits <= 2) return blocks_each * multiprocessors;
  return kGroup * blocks_each / splits * splits * std::max(1, ceil_div(multiprocessors - kGroup / 2, kGroup));
}

// The costs are fitted to an H100's times for every tile and split of eight layer shapes, in MXFP4 and W4A4.
double estimated_time(const ProductShape& shape, Tile tile, int splits) {
  const int blocks_each = blocks_a_multiprocessor(tile, shape.bytes);
  const int slots = slots_for(shape.multiprocessors, blocks_each, splits);
  const int row_tiles = shape.expert_rows > 0 ? shape.expert_tiles : ceil_div(shape.rows, tile.rows);
  const int blocks = ceil_div(shape.outputs, tile.outputs) * row_tiles * splits;
  const int rounds = ceil_div(blocks, slots);

  // A tile of K is bound by the tensor cores, by decoding the weights or by the L2 cache.
  const double sums = tile.outputs * tile.rows;
  const int loaded_bytes =
      tile.outputs / kStripRows * tile_bytes(shape.layout.element) + (shape.bytes ? 1 : 2) * kTileInputs * tile.rows;
  const double busy = std::max({(shape.bytes ? 1.1 : 0.77) * sums / 32, 2.8 * tile.outputs, loaded_bytes / 30.0});
  const double a_step = std::max(ceil_div(blocks * blocks_each, slots) * busy, rounds * (busy + 30));
  const double writing = 190 + 0.077 * sums;
  const double adding_splits = splits > 1 ? 6000 + 0.26 * sums + 38 * splits : 0;
  return ceil_div(shape.layout.tiles, splits) * a_step + rounds * (writing + adding_splits);
}

bool is_legal(const ProductShape& shape, Tile tile, int splits) {
  if (shape.expert_rows > 0) return tile.rows == shape.expert_rows;
  if (shape.rows <= kMostFewRows && !shape.batch_invariant) return false;
  return (splits == 1 || tile.rows <= kMostSplitRows) && (!shape.bytes || tile.rows <= kMostByteRows);
}

// With its time. Empty if none is legal.
std::pair<Tile, double> fastest_tile(const ProductShape& shape, int splits) {
  std::pair<Tile, double> best = {{}, INFINITY};
  for (const Tile tile : kWarpgroupTiles) {
    if (!is_legal(shape, tile, splits)) continue;
    if (const double time = estimated_time(shape, tile, splits); time < best.second) best = {tile, time};
  }
  return best;
}

}  // namespace

int k_splits(ProductShape shape) {
  constexpr int kTypicalRows = 32;
  constexpr int kLeastTiles = 4;
  if (shape.expert_rows > 0) return 1;
  if (shape.batch_invariant) shape.rows = kTypicalRows;
  const int most = std::clamp(shape.layout.tiles / kLeastTiles, 1, kMostKSplits);
  std::pair best = {fastest_tile(shape, 1).second, 1};
  for (int splits = 2; splits <= most; ++splits) best = std::min(best, {fastest_tile(shape, splits).second, splits});
  return best.second;
}

std::vector<Tile> legal_tiles(const ProductShape& shape) {
  const int splits = k_splits(shape);
  std::vector<Tile> tiles;
  std::ranges::copy_if(kWarpgroupTiles, std::back_inserter(tiles),
                       [&](Tile tile) { return is_legal(shape, tile, splits); });
  return tiles;
}

ProductCut choose_cut(const ProductShape& shape, Tile wanted) {
  const int splits = k_splits(shape);
  if (shape.expert_rows > 0) wanted.rows = shape.expert_rows;
  const bool built = std::ranges::find(kWarpgroupTiles, wanted) != kWarpgroupTiles.end();
  return {built && is_legal(shape, wanted, splits) ? wanted : fastest_tile(shape, splits).first, splits};
}

int expert_tile_rows(const RoutingRule& rule, int tokens, bool batch_invariant, Products products) {
  const bool warpgroups = products != Products::kMma;
  const double mean = 1.0 * tokens * rule.top_k / rule.experts;
  if (!warpgroups) {
    if (mean > 96) return 128;
    if (mean > 24 || batch_invariant) return 64;
    if (tokens > 8 && mean > 4) return 16;
  }
  if (!warpgroups || (tokens <= 8 && !batch_invariant)) return tokens > 2 ? 8 : 2;
  // Every tile reads its expert's weights, which costs about as much as 64 rows do. Most experts get fewer rows than
  // two deviations above the mean.
  const int most = std::min(tokens, static_cast<int>(mean + 2 * std::sqrt(mean)) + 1);
  const auto cost = [&](Tile tile) {
    return std::pair(products == Products::kByteWarpgroups && tile.rows > kMostByteRows,
                     ceil_div(most, tile.rows) * (tile.rows + 64));
  };
  return std::ranges::min(kWarpgroupTiles, {}, cost).rows;
}

// Each expert may end in a tile of one row.
int most_expert_tiles(const RoutingRule& rule, int tokens, int tile_rows) {
  if (rule.scoring == Scoring::kEveryExpert) return rule.experts * ceil_div(tokens, tile_rows);
  const int pairs = tokens * rule.top_k;
  const int used = std::min(pairs, rule.experts);
  return tokens <= tile_rows ? used : used + (pairs - used) / tile_rows;
}

}  // namespace nybble::cuda
