#include <algorithm>

#include "backends/opencl/context.h"
#include "backends/opencl/input_stage.h"
#include "backends/opencl/loaders.h"
#include "backends/opencl/matrix_units.h"
#include "backends/opencl/strips.h"

namespace nybble::opencl {
namespace {

constexpr int kFewRows = 4;  // of a work-group, where there is more than one

// A kernel for more than a few rows.
struct TiledGemm {
  std::string_view kernel;
  std::string defines;
  std::vector<Tile> tiles;  // from the largest
  // Rows from which it is taken: of a single layer, and of an expert on average.
  int least_rows;
  int least_expert_rows;
};

TiledGemm in_fp32() { return {"gemm_tiles", "", {{128, 128}, {128, 64}, {64, 32}}, 33, 12}; }

TiledGemm on_matrix_unit(const MatrixInstance& instance) {
  std::vector<Tile> tiles = {{128, 128}, {128, 64}, {128, 32}, {32, 32}};
  std::erase_if(tiles, [&](Tile tile) { return tile.rows > instance.max_rows; });
  return {"gemm_matrix", fmt::format(" -D{}", instance.macro), std::move(tiles), kFewRows + 1, 2};
}

struct StoredPiece {
  Piece piece;
  Buffer weights;
};

// Whole experts where one fits in a buffer, and otherwise runs of strips.
std::vector<Piece> cut_into_buffers(const StripLayout& layout, int slots, uint64_t largest_buffer) {
  const auto slots_each = static_cast<int>(std::clamp<uint64_t>(largest_buffer / layout.bytes(), 1, slots));
  const auto strips_each =
      static_cast<int>(std::clamp<uint64_t>(largest_buffer / layout.strips().bytes, 1, layout.count()));
  std::vector<Piece> pieces;
  for (int slot = 0; slot < slots; slot += slots_each) {
    for (int strip = 0; strip < layout.count(); strip += strips_each)
      pieces.push_back(
          {slot, std::min(slots_each, slots - slot), strip, std::min(strips_each, layout.count() - strip)});
  }
  return pieces;
}

std::vector<StoredPiece> store_weights(Context& context, const GroupedLinear& grouped, const StripLayout& layout) {
  constexpr size_t kStagingBytes = size_t{32} << 20;
  const std::vector<int> present = grouped.present();
  const size_t strip_bytes = layout.strips().bytes;
  const auto batch = static_cast<int>(std::clamp<size_t>(kStagingBytes / strip_bytes, 1, layout.count()));
  std::vector<uint8_t> staging(batch * strip_bytes);
  std::vector<StoredPiece> stored;
  bool is_staged = false;
  for (const Piece& piece :
       cut_into_buffers(layout, static_cast<int>(present.size()), context.queue.platform().largest_buffer)) {
    Buffer weights = context.queue.allocate(strip_bytes * piece.slots * piece.strips);
    for (int slot = 0; slot < piece.slots; ++slot) {
      for (int done = 0; done < piece.strips; done += batch) {
        const int first = piece.first_strip + done;
        const int count = std::min(batch, piece.strips - done);
        if (!std::exchange(is_staged, true) || !context.options.dummy_weights)
          layout.pack(context.pool, grouped.members[present[piece.first_slot + slot]], {first, first + count},
                      staging.data());
        context.queue.write(weights, strip_bytes * (size_t{1} * slot * piece.strips + done),
                            std::as_bytes(std::span(staging).first(strip_bytes * count)));
      }
    }
    stored.push_back({piece, std::move(weights)});
  }
  return stored;
}

class DeviceLinear : public Linear {
 public:
  DeviceLinear(Context& context, const GroupedLinear& grouped, bool emulates, TiledGemm many_rows)
      : context_(context),
        many_rows_(std::move(many_rows)),
        layout_(grouped.problem(), emulates),
        takes_dots_(!emulates && takes_integer_dots(context.queue.platform(), grouped.problem().scheme)),
        input_(context, grouped, takes_dots_),
        pairs_a_token_(grouped.pairs_a_token()),
        args_{.strips = layout_.strips(),
              .experts = grouped.routing ? grouped.routing->experts : 0,
              .pairs_an_input = input_.pairs_an_input(),
              .rounding_group = input_.rounding_group(),
              .gates = grouped.problem().epilogue == Epilogue::kGated,
              .accumulates = grouped.problem().epilogue == Epilogue::kAccumulate,
              .gating = args_of(grouped.problem().gating)},
        pieces_(store_weights(context, grouped, layout_)),
        slots_(context.queue.constants(grouped.routing ? gpu::places_of_members(grouped) : std::vector<int32_t>{})),
        one_row_(few_rows_gemm(1, group_for_one_row())),
        few_rows_(few_rows_gemm(kFewRows, kWideGroup)),
        look_up_(context.queue, "look_up", kWideGroup) {
    for (const Tile tile : many_rows_.tiles) {
      tiled_.emplace_back(
          context.queue, many_rows_.kernel, kWideGroup,
          fmt::format("{}{} -DOUTPUTS={} -DROWS={}", layout_.defines(), many_rows_.defines, tile.outputs, tile.rows));
    }
  }

  void apply(const Matrix& input, const Matrix& output, int tokens) override {
    const Rows prepared = input_.apply(input, tokens);
    const int rows = args_.rows = tokens * pairs_a_token_;
    if (takes_tiles(rows)) {
      const size_t choice = choose_tile(tokens);
      return multiply(tiled_[choice], many_rows_.tiles[choice], prepared, output);
    }
    const bool is_single = rows <= std::max(1, args_.experts);
    multiply(is_single ? one_row_ : few_rows_, {kStripRows, is_single ? 1 : kFewRows}, prepared, output,
             context_.input_codes, context_.input_scales);
  }

  void look_up(const Matrix& output, int first_token) override {
    constexpr int kPiece = 16;
    const int row_step = layout_.is_plain() ? static_cast<int>(args_.strips.row_bytes) : kPiece;
    const int piece_step = layout_.is_plain() ? kPiece : kPiece * kStripRows;
    const DeviceStep& step = context_.step;
    for (const auto& [piece, weights] : pieces_) {
      look_up_({step.rows, look_up_.groups_for(args_.strips.inputs)}, args_.strips, piece, weights, row_step,
               piece_step, first_token, output, step.words, step.places, context_.sampled);
    }
  }

  std::vector<Tile> legal_tiles(int tokens) const override {
    if (!takes_tiles(tokens * pairs_a_token_)) return {};
    return many_rows_.tiles;
  }

 private:
  Launcher few_rows_gemm(int rows, int group) const {
    return {context_.queue, "gemm_few_rows", group,
            fmt::format("{} -DINTEGER_DOTS={:d} -DROWS={}", layout_.defines(), takes_dots_, rows)};
  }

  // Whether the order of additions may depend on the count of rows.
  bool is_free() const { return !layout_.is_plain() && !context_.options.arithmetic.batch_invariant; }

  // A compute unit that gets a single strip needs more work-items to keep memory busy.
  int group_for_one_row() const {
    constexpr int kLarger = 2 * kWideGroup;
    const DeviceFacts& device = context_.queue.device();
    const bool is_narrow = args_.experts == 0 && layout_.count() <= device.compute_units;
    const bool is_long = args_.strips.chunks > kLarger / kStripLanes;
    return is_free() && is_narrow && is_long && device.largest_group >= kLarger ? kLarger : kWideGroup;
  }

  void multiply(Launcher& gemm, Tile tile, const Rows& input, const Matrix& output, const auto&... more) {
    Routes& routes = context_.routes;
    const bool sorts = args_.experts > 0 && tile.rows > 1;
    if (sorts) routes.sort(args_.rows, args_.experts);
    for (const auto& [piece, weights] : pieces_) {
      args_.piece = piece;
      const Grid grid = {sorts ? args_.rows / tile.rows + args_.experts : ceil_div(args_.rows, tile.rows),
                         ceil_div(piece.strips, tile.outputs / kStripRows)};
      gemm(grid, args_, weights, input, output, sorts ? routes.sorted : routes.choices, routes.starts, slots_, more...);
    }
  }

  bool takes_tiles(int rows) const {
    return is_free() &&
           rows >= (args_.experts > 0 ? many_rows_.least_expert_rows * args_.experts : many_rows_.least_rows);
  }

  // Unless a table says otherwise, the largest that is mostly full and leaves no compute unit idle.
  size_t choose_tile(int tokens) const {
    const std::vector<Tile>& all = many_rows_.tiles;
    if (const auto named = std::ranges::find(all, tiles[bucket_of(tokens)]); named != all.end())
      return named - all.begin();
    const int members = std::max(1, args_.experts);
    const int rows = ceil_div(tokens * pairs_a_token_, members);
    const auto suits = [&](Tile tile) {
      const int64_t groups =
          int64_t{members} * ceil_div(rows, tile.rows) * ceil_div(args_.strips.outputs, tile.outputs);
      const bool is_full = tile.rows == all.back().rows || 4 * rows >= 3 * round_up(rows, tile.rows);
      return is_full && groups >= context_.queue.device().compute_units;
    };
    return std::find_if(all.begin(), all.end() - 1, suits) - all.begin();
  }

  Context& context_;
  TiledGemm many_rows_;
  StripLayout layout_;
  bool takes_dots_;
  InputStage input_;
  int pairs_a_token_;
  GemmArgs args_;
  std::vector<StoredPiece> pieces_;
  Buffer slots_;
  Launcher one_row_;
  Launcher few_rows_;
  std::vector<Launcher> tiled_;
  Launcher look_up_;
};

}  // namespace

std::unique_ptr<Linear> emulate_linear(Context& context, const GroupedLinear& grouped) {
  return std::make_unique<DeviceLinear>(context, grouped, true, in_fp32());
}

std::unique_ptr<Linear> load_fused_linear(Backend& backend, const GroupedLinear& grouped) {
  return std::make_unique<DeviceLinear>(context_of(backend), grouped, false, in_fp32());
}

std::unique_ptr<Linear> load_matrix_linear(Backend& backend, const GroupedLinear& grouped) {
  Context& context = context_of(backend);
  return std::make_unique<DeviceLinear>(context, grouped, false,
                                        on_matrix_unit(matrix_instance(context.queue.platform())));
}

}  // namespace nybble::opencl
