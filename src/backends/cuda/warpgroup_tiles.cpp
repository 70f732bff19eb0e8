#include "backends/cuda/warpgroup_tiles.h"

#include <algorithm>
#include <cmath>

namespace nybble::cuda {
namespace {

// In nanoseconds, fitted to an H100's times for every tile and split of eight layer shapes, in INT4, MXFP8 and W4A4.
double estimated_time(const ProductShape& shape, Tile tile, int splits) {
  // A cluster stays within a group of multiprocessors, so larger ones reach only 112 of the 132.
  const int multiprocessors = std::max(1, splits <= 2 ? shape.multiprocessors : shape.multiprocessors * 112 / 132);
  const int blocks = ceil_div(shape.outputs, tile.outputs) * ceil_div(shape.rows, tile.rows) * splits;
  const int rounds = ceil_div(blocks, multiprocessors * blocks_a_multiprocessor(tile, shape.bytes));

  // A tile of K is bound by the tensor cores, by decoding the weights or by the L2 cache.
  const double sums = tile.outputs * tile.rows;
  const int loaded_bytes =
      tile.outputs / kStripRows * tile_bytes(shape.layout.element) + (shape.bytes ? 1 : 2) * kTileInputs * tile.rows;
  const double multiplying = (shape.bytes ? 0.012 : 0.013) * sums + 0.85 * tile.outputs;
  const double busy = std::max({multiplying, 1.9 * tile.outputs, 0.017 * loaded_bytes});
  const double a_step = std::max(ceil_div(blocks, multiprocessors) * busy, rounds * (busy + 10));
  const double writing = 600 + 0.1 * sums;
  const double adding_splits = splits > 1 ? 610 + 0.13 * sums + 100 * splits : 0;
  return ceil_div(shape.layout.tiles, splits) * a_step + rounds * (writing + adding_splits);
}

// How many of the router's tiles are in use is not known here, so this goes by times of gpt-oss and MiniMax-M3.
Tile usual_expert_tile(const ProductShape& shape) {
  const bool wide = shape.expert_rows > 32 || (shape.expert_rows == 32 && shape.outputs >= 4096);
  return {wide ? 256 : 128, shape.expert_rows};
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
  const auto fits = [&](Tile tile) {
    return std::ranges::find(kWarpgroupTiles, tile) != kWarpgroupTiles.end() && is_legal(shape, tile, splits);
  };
  if (shape.expert_rows == 0) return {fits(wanted) ? wanted : fastest_tile(shape, splits).first, splits};
  for (const Tile tile : {Tile{wanted.outputs, shape.expert_rows}, usual_expert_tile(shape)}) {
    if (fits(tile)) return {tile};
  }
  return {};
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
