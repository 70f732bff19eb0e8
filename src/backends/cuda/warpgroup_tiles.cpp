#include "backends/cuda/warpgroup_tiles.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace nybble::cuda {
namespace {

// In nanoseconds, fitted to an H100's times for every tile and split of eight layer shapes, in INT4, MXFP8 and W4A4.
double estimated_time(const GemmShape& shape, Tile tile, int segments, bool in_clusters) {
  const int splits = in_clusters ? segments : 1;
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
  const double adding = in_clusters ? 610 + 0.13 * sums + 100 * splits : (segments - 1) * (300 + 0.06 * sums);
  return ceil_div(shape.layout.tiles, splits) * a_step + rounds * (writing + adding);
}

// How many of the router's tiles are in use is not known here, so this goes by times of gpt-oss and MiniMax-M3.
Tile usual_expert_tile(const GemmShape& shape) {
  const bool wide = shape.expert_rows > 32 || (shape.expert_rows == 32 && shape.outputs >= 4096);
  return {wide ? 256 : 128, shape.expert_rows};
}

bool fits_clusters(Tile tile) { return tile.rows <= kMaxClusterRows; }

bool is_legal(const GemmShape& shape, Tile tile, int segments) {
  if (takes_gemv(shape)) return false;
  if (shape.expert_rows > 0) return tile.rows == shape.expert_rows;
  if (shape.bytes && shape.layout.element != Element::kInt8 && tile.rows > kMaxByteRows) return false;
  return shape.batch_invariant || (shape.rows > kMaxFewRows && (segments == 1 || fits_clusters(tile)));
}

// Only batch invariance asks for segments where the tiles alone would fill the GPU.
bool runs_in_clusters(const GemmShape& shape, Tile tile, int segments) {
  if (segments == 1 || !fits_clusters(tile)) return false;
  return !shape.batch_invariant ||
         estimated_time(shape, tile, segments, true) < estimated_time(shape, tile, segments, false);
}

// With its time. Empty if none is legal.
std::pair<Tile, double> fastest_tile(const GemmShape& shape, int segments) {
  std::pair<Tile, double> best = {{}, INFINITY};
  for (const Tile tile : kWarpgroupTiles) {
    if (!is_legal(shape, tile, segments)) continue;
    const double time = estimated_time(shape, tile, segments, runs_in_clusters(shape, tile, segments));
    if (time < best.second) best = {tile, time};
  }
  return best;
}

int count_segments(GemmShape shape) {
  constexpr int kTypicalRows = 32;
  if (shape.expert_rows > 0) return 1;
  if (shape.batch_invariant) shape.rows = kTypicalRows;
  // Segments cost a long prompt more than they gain where the outputs alone fill the GPU.
  if (shape.batch_invariant && shape.outputs > 128 * shape.multiprocessors) return 1;
  int most = std::clamp(shape.layout.tiles / kLeastSegmentTiles, 1, kMaxSegments);
  // Weights that need no decoding fill memory's queues from a third of the multiprocessors.
  if (shape.batch_invariant && shape.layout.element == Element::kBF16)
    most = std::min(most, std::max(2, ceil_div(128 * shape.multiprocessors / 3, shape.outputs)));
  std::pair best = {fastest_tile(shape, 1).second, 1};
  for (int count = 2; count <= most; ++count) best = std::min(best, {fastest_tile(shape, count).second, count});
  return best.second;
}

}  // namespace

Segments segments_of(GemmShape shape) {
  const int steps = ceil_div(shape.layout.tiles, shape.bytes ? 2 : 1);
  // The kernel for one row must find the same segments among its runs of tiles.
  const int unit = shape.batch_invariant && !shape.bytes ? kLeastSegmentTiles : 1;
  Segments segments{count_segments(shape)};
  for (int i = 1; i <= segments.count; ++i)
    segments.starts[i] = std::min(steps, ceil_div(steps, unit) * i / segments.count * unit);
  return segments;
}

// Its input stays in shared memory, and a shift finds a tile's record. It cannot match the sums of FP8 tensor cores.
bool takes_gemv(const GemmShape& shape) {
  const WeightLayout& layout = shape.layout;
  return shape.rows == 1 && !(shape.bytes && shape.batch_invariant) && layout.tiles <= 1024 &&
         (layout.tiles_per_record == layout.tiles || std::has_single_bit<unsigned>(layout.tiles_per_record));
}

std::vector<Tile> legal_tiles(const GemmShape& shape) {
  const int segments = count_segments(shape);
  std::vector<Tile> tiles;
  std::ranges::copy_if(kWarpgroupTiles, std::back_inserter(tiles),
                       [&](Tile tile) { return is_legal(shape, tile, segments); });
  return tiles;
}

GemmCut choose_cut(const GemmShape& shape, Tile wanted) {
  const Segments segments = segments_of(shape);
  const auto fits = [&](Tile tile) {
    return std::ranges::find(kWarpgroupTiles, tile) != kWarpgroupTiles.end() && is_legal(shape, tile, segments.count);
  };
  if (shape.expert_rows == 0) {
    const Tile tile = fits(wanted) ? wanted : fastest_tile(shape, segments.count).first;
    return {tile, segments, tile != Tile{} && runs_in_clusters(shape, tile, segments.count)};
  }
  for (const Tile tile : {Tile{wanted.outputs, shape.expert_rows}, usual_expert_tile(shape)}) {
    if (fits(tile)) return {tile, segments};
  }
  return {{}, segments};
}

int expert_tile_rows(const RoutingRule& rule, int tokens, bool batch_invariant, TensorCores cores) {
  const bool warpgroups = cores != TensorCores::kMma;
  const double mean = 1.0 * tokens * rule.top_k / rule.experts;
  if (!warpgroups) {
    if (mean > 96) return 128;
    if (mean > 24 || batch_invariant) return 64;
    if (tokens > 8 && mean > 4) return 16;
  }
  // From two tokens on, persistent blocks read the experts faster than many short ones. Heads of MLA are too small.
  const int few = rule.scoring == Scoring::kEveryExpert ? 8 : 1;
  if (!warpgroups || (tokens <= few && !batch_invariant)) return tokens > 2 ? 8 : 2;
  // Every tile reads its expert's weights, which costs about as much as 64 rows do. Most experts get fewer rows than
  // two deviations above the mean.
  const int most = std::min(tokens, static_cast<int>(mean + 2 * std::sqrt(mean)) + 1);
  const auto cost = [&](Tile tile) {
    return std::pair(cores == TensorCores::kByteWarpgroups && tile.rows > kMaxByteRows,
                     ceil_div(most, tile.rows) * (tile.rows + 64));
  };
  return std::ranges::min(kWarpgroupTiles, {}, cost).rows;
}

// Each expert may end in a tile of one row.
int max_expert_tiles(const RoutingRule& rule, int tokens, int tile_rows) {
  if (rule.scoring == Scoring::kEveryExpert) return rule.experts * ceil_div(tokens, tile_rows);
  const int pairs = tokens * rule.top_k;
  const int used = std::min(pairs, rule.experts);
  const int shared = rule.shared == SharedExpert::kNone ? 0 : ceil_div(tokens, tile_rows);
  return shared + (tokens <= tile_rows ? used : used + (pairs - used) / tile_rows);
}

}  // namespace nybble::cuda
