#include "backends/opencl/tiled_gemm.h"

#include <algorithm>

namespace nybble::opencl {
namespace {

constexpr int kStepChunks = 4;      // the longest step of a matrix unit's GEMM, by which inputs are split
constexpr int kUsualRows = 64;      // of the tile that is nearly as fast as the taller ones
constexpr int kMostSplitRows = 64;  // that count as one wave's work

std::vector<Tile> tiles_of(const MatrixInstance* unit, bool is_scaled) {
  if (unit == nullptr) return {{128, 128}, {128, 64}, {64, 32}};
  // The model of scaled MFMA takes one wave.
  if (is_scaled && unit->unit == MatrixUnit::kPlain) return {{32, 32}};
  std::vector<Tile> tiles = {{256, 128}, {128, 128}, {128, 64}, {128, 32}, {128, 16}};
  std::erase_if(tiles, [&](Tile tile) { return tile.rows > unit->max_rows; });
  return tiles;
}

// For the kernels around a matrix unit's GEMM, which read no weights.
std::string helper_defines(const MatrixInstance* unit, std::optional<Element> scaled_input) {
  return fmt::format("-DPLAIN=1 -DROWS=1 {}{}", unit == nullptr ? "" : unit->options,
                     scaled_input ? " -DINPUT=" + macro_of(*scaled_input) : "");
}

}  // namespace

TiledGemm::TiledGemm(Context& context, const GroupedLinear& grouped, const StripLayout& layout, const GemmArgs& args,
                     const MatrixInstance* unit)
    : context_(context),
      args_(args),
      unit_(unit),
      scaled_input_(unit == nullptr ? std::nullopt : scaled_input_of(unit->unit, grouped.problem().scheme)),
      tiles_(tiles_of(unit, scaled_input_.has_value())),
      convert_(context.queue, scaled_input_ ? "encode_rows" : "narrow_rows", kWideGroup,
               helper_defines(unit, scaled_input_)),
      add_splits_(context.queue, "add_splits", kNarrowGroup, helper_defines(unit, std::nullopt)) {
  for (const Tile tile : tiles_)
    kernels_.push_back(
        kernel_for(tile, fmt::format("{} -DOUTPUTS={} -DROWS={}", layout.defines(), tile.outputs, tile.rows)));
  if (unit == nullptr) return;
  const size_t rows = size_t{1} * context.options.limits.rows * grouped.pairs_a_token() / args.pairs_an_input;
  context.queue.reserve(context.converted, rows * converted_row_bytes());
  context.queue.reserve(context.spare, sizeof(float) * wanted_waves() * kStripRows * kMostSplitRows);
}

// A wave of a matrix unit takes a strip, or two where a work-group has too few waves for that.
Launcher TiledGemm::kernel_for(Tile tile, const std::string& defines) const {
  if (unit_ == nullptr) return {context_.queue, "gemm_tiles", kWideGroup, defines};
  const int group = std::min(kWideGroup, tile.outputs / kStripRows * (scaled_input_ ? kScaledLanes : unit_->lanes));
  if (scaled_input_)
    return {context_.queue, "gemm_scaled", group,
            fmt::format("{} {} -DINPUT={}", defines, unit_->options, macro_of(*scaled_input_))};
  return {context_.queue, "gemm_matrix", group,
          fmt::format("{} {} -DNARROW_INPUT={:d} -DEXPERTS={:d}", defines, unit_->options, converts_for(tile),
                      args_.experts > 0)};
}

bool TiledGemm::takes(int rows) const {
  if (args_.experts > 0) return rows >= (unit_ == nullptr ? 12 : 2) * args_.experts;
  return rows > (unit_ == nullptr ? 32 : kFewRows);
}

// Lower tiles round the input as they read it, which saves a launch.
bool TiledGemm::converts_for(Tile tile) const {
  return scaled_input_ || (unit_ != nullptr && tile.rows >= std::min(kUsualRows, unit_->max_rows));
}

int TiledGemm::converted_row_bytes() const {
  constexpr int kScaleBytes = 16;
  const int chunks = args_.strips.chunks;
  if (!scaled_input_) return chunks * kChunk * static_cast<int>(sizeof(uint16_t));
  return ceil_div(chunks, kStepChunks) * (kStepChunks * kChunk * bit_width(*scaled_input_) / 8 + kScaleBytes);
}

// Enough to keep memory busy.
int TiledGemm::wanted_waves() const { return 12 * context_.queue.device().compute_units; }

// It does not depend on the tile, since it shows in the bits.
int TiledGemm::split_chunks(int rows) const {
  const int chunks = args_.strips.chunks;
  if (unit_ == nullptr || args_.experts > 0) return chunks;
  const int strips = ceil_div(args_.strips.outputs, int{kStripRows});
  const int splits = std::max(1, wanted_waves() / strips / ceil_div(rows, kMostSplitRows));
  return round_up(std::max(ceil_div(chunks, splits), 2 * kStepChunks), kStepChunks);
}

// The largest that is mostly full and leaves no compute unit idle.
size_t TiledGemm::choose_tile(int rows) const {
  const int members = std::max(1, args_.experts);
  const int own_rows = ceil_div(rows, members);
  const int splits = ceil_div(args_.strips.chunks, split_chunks(rows));
  const auto suits = [&](Tile tile) {
    const int64_t groups =
        int64_t{members} * splits * ceil_div(own_rows, tile.rows) * ceil_div(args_.strips.outputs, tile.outputs);
    // Each tile of a matrix unit decodes the weights again, which costs more than empty rows do.
    const bool is_full =
        unit_ != nullptr ? 2 * own_rows > tile.rows : 4 * own_rows >= 3 * round_up(own_rows, tile.rows);
    // A compute unit holds so few of the tallest tiles that a last, part-filled round of them shows.
    const int units = context_.queue.device().compute_units;
    const int64_t round = int64_t{units} * tiles_.front().outputs / tile.outputs;
    const bool ends_well =
        unit_ == nullptr || args_.experts > 0 || tile.rows <= kUsualRows || 10 * groups >= 9 * round_up(groups, round);
    return is_full && groups >= units && ends_well;
  };
  return std::find_if(tiles_.begin(), tiles_.end() - 1, suits) - tiles_.begin();
}

GemmLaunch TiledGemm::prepare(int rows, Tile wanted, const Rows& input) {
  const auto named = std::ranges::find(tiles_, wanted);
  const size_t choice = named != tiles_.end() ? named - tiles_.begin() : choose_tile(rows);
  GemmLaunch launch = {kernels_[choice], tiles_[choice], input, split_chunks(rows)};
  if (!converts_for(launch.tile)) return launch;
  constexpr int kOctets = kChunk / kOctet;
  convert_({rows / args_.pairs_an_input, convert_.groups_for(round_up(args_.strips.chunks, kStepChunks) * kOctets)},
           input, args_.strips.chunks * kOctets, context_.converted, context_.input_scales);
  launch.input = {context_.converted.memory.get(), {0, converted_row_bytes() / static_cast<int>(sizeof(float))}};
  return launch;
}

}  // namespace nybble::opencl
