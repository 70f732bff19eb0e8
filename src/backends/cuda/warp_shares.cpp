#include "backends/cuda/warp_shares.h"

#include <algorithm>
#include <tuple>

namespace nybble::cuda {
namespace {

constexpr int kMostStages = 4;
// Stages of a block that keep memory busy, and the number past which more gain nothing.
constexpr int kLeastBusyStages = 16;
constexpr int kMostBusyStages = 32;

WarpShares lay_out(const ProductShape& shape, const RunLayout& run, int warps, int stages, bool keeps_tokens) {
  constexpr int kFloatsBytes = kMostSeveralRows * sizeof(float);
  WarpShares shares{warps, stages, keeps_tokens ? ceil_div(run.runs, warps) : 2, keeps_tokens};
  shares.slots_at = stages * run.stage_bytes;
  shares.squares_at = shares.slots_at + shares.slots * shape.rows * run.tiles * kTokenBytes;
  // The sums of a block's only strips go into the ring, which is free by then.
  if (shape.outputs > shape.multiprocessors * kStripsAtOnce * kStripRows) {
    shares.sums_at = shares.squares_at;
    shares.squares_at += kStripsAtOnce * kStripRows * kFloatsBytes;
  }
  shares.barriers_at = shares.squares_at + kFloatsBytes;
  shares.warp_bytes = round_up(shares.barriers_at + stages * static_cast<int>(sizeof(uint64_t)), 16);
  return shares;
}

// Reading the tokens once counts most, then enough warps to hide each other's waits, then the bytes on their way.
auto merit(const RunLayout& run, const WarpShares& shares) {
  const int busy = std::min(kMostBusyStages, shares.stages * run.runs / ceil_div(run.runs, shares.warps));
  return std::tuple(shares.keeps_tokens && busy >= kLeastBusyStages, 2 * shares.warps > kMostSummingWarps, busy,
                    shares.warps);
}

}  // namespace

std::optional<WarpShares> share_several_rows(const ProductShape& shape) {
  if (shape.rows < 2 || shape.rows > kMostSeveralRows || shape.expert_rows > 0 || shape.batch_invariant ||
      !has_whole_records_in_runs(shape.layout))
    return std::nullopt;
  const RunLayout run = run_layout(shape.layout);
  std::optional<WarpShares> best;
  for (int warps = std::min(run.runs, kMostSummingWarps); warps > 0; --warps) {
    for (int stages = 2; stages <= kMostStages; ++stages) {
      for (const bool keeps_tokens : {true, false}) {
        const WarpShares shares = lay_out(shape, run, warps, stages, keeps_tokens);
        if (shares.block_bytes() <= kMostSharingBlockBytes && (!best || merit(run, shares) > merit(run, *best)))
          best = shares;
      }
    }
  }
  return best;
}

}  // namespace nybble::cuda
