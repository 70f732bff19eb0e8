#include <algorithm>

#include "backends/opencl/context.h"
#include "backends/opencl/input_stage.h"
#include "backends/opencl/loaders.h"
#include "backends/opencl/tiled_gemm.h"

namespace nybble::opencl {
namespace {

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
  DeviceLinear(Context& context, const GroupedLinear& grouped, bool emulates, const MatrixInstance* unit = nullptr)
      : context_(context),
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
        loads_ahead_(is_free() && !takes_dots_ && context.queue.device().is_gpu &&
                     bit_width(grouped.problem().scheme.weights.element) <= 8),
        one_row_(loads_ahead_ ? one_row_gemm(false) : few_rows_gemm(1, group_for_one_row())),
        normalizing_(one_row_gemm(true)),
        few_rows_(few_rows_gemm(kFewRows, kWideGroup)),
        many_rows_(context, grouped, layout_, args_, unit),
        look_up_(context.queue, "look_up", kWideGroup) {}

  void apply(const Matrix& input, const Matrix& output, int tokens) override {
    const int rows = args_.rows = tokens * pairs_a_token_;
    const bool is_single = rows <= std::max(1, args_.experts);
    const auto one_by_one = [&](Launcher& gemm, const Rows& from) {
      multiply({gemm, {kStripRows, 1}, from, args_.strips.chunks}, output, input_.gains(), input_.epsilon());
    };
    // One launch less, where launches are much of the time.
    if (is_single && loads_ahead_ && input_.gains().memory)
      return one_by_one(normalizing_, context_.queue.rows_of(input));
    const Rows prepared = input_.apply(input, tokens);
    if (takes_tiles(rows)) return multiply(many_rows_.prepare(rows, tiles[bucket_of(tokens)], prepared), output);
    if (is_single && loads_ahead_) return one_by_one(one_row_, prepared);
    multiply({is_single ? one_row_ : few_rows_, {kStripRows, is_single ? 1 : kFewRows}, prepared, args_.strips.chunks},
             output, context_.input_codes, context_.input_scales);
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
    return many_rows_.tiles();
  }

 private:
  Launcher few_rows_gemm(int rows, int group) const {
    return {context_.queue, "gemm_few_rows", group,
            fmt::format("{} -DINTEGER_DOTS={:d} -DROWS={}", layout_.defines(), takes_dots_, rows)};
  }

  Launcher one_row_gemm(bool normalizes) const {
    return {context_.queue, "gemm_one_row", group_for_one_row(),
            fmt::format("{} -DROWS=1 -DNORMALIZES={:d} -DSUBNORMALS={:d}", layout_.defines(), normalizes,
                        context_.queue.device().keeps_subnormals)};
  }

  // Whether the order of additions may depend on the count of rows.
  bool is_free() const { return !layout_.is_plain() && !context_.options.arithmetic.batch_invariant; }

  // A compute unit that gets a single strip needs more work-items to keep memory busy. Where strips are many, small
  // groups make more turns each, and so wait less for their first.
  int group_for_one_row() const {
    constexpr int kLarger = 2 * kWideGroup;
    const DeviceFacts& device = context_.queue.device();
    for (int group = kNarrowGroup; loads_ahead_ && group < kWideGroup; group *= 2) {
      if (int64_t{group} * layout_.count() * pairs_a_token_ >= kLarger * device.compute_units) return group;
    }
    const bool is_narrow = args_.experts == 0 && layout_.count() <= device.compute_units;
    const bool is_long = args_.strips.chunks > kLarger / kStripLanes;
    return is_free() && is_narrow && is_long && device.largest_group >= kLarger ? kLarger : kWideGroup;
  }

  void multiply(const GemmLaunch& gemm, const Matrix& output, const auto&... more) {
    Routes& routes = context_.routes;
    const Tile tile = gemm.tile;
    const bool sorts = args_.experts > 0 && tile.rows > 1;
    if (sorts) routes.sort(args_.rows, args_.experts);
    args_.split_chunks = gemm.split_chunks;
    for (const StoredPiece& stored : pieces_) {
      args_.piece = stored.piece;
      const auto launch = [&](Launcher& kernel, Grid grid, const auto&... rest) {
        kernel(grid, args_, stored.weights, gemm.input, output, sorts ? routes.sorted : routes.choices, routes.starts,
               slots_, context_.spare, rest...);
      };
      const Grid grid = {
          sorts ? args_.rows / tile.rows + args_.experts : ceil_div(args_.rows, tile.rows),
          ceil_div(stored.piece.strips, tile.outputs / kStripRows),
          gemm.split_chunks < args_.strips.chunks ? ceil_div(args_.strips.chunks, gemm.split_chunks) : 1};
      launch(gemm.kernel, grid, more...);
      Launcher& add_splits = many_rows_.add_splits();
      if (grid.z > 1) launch(add_splits, {args_.rows, add_splits.groups_for(stored.piece.strips * kStripRows / 2)});
    }
  }

  bool takes_tiles(int rows) const { return is_free() && many_rows_.takes(rows); }

  Context& context_;
  StripLayout layout_;
  bool takes_dots_;
  InputStage input_;
  int pairs_a_token_;
  GemmArgs args_;
  std::vector<StoredPiece> pieces_;
  Buffer slots_;
  bool loads_ahead_;  // for a single row
  Launcher one_row_;
  Launcher normalizing_;
  Launcher few_rows_;
  TiledGemm many_rows_;
  Launcher look_up_;
};

}  // namespace

std::unique_ptr<Linear> emulate_linear(Context& context, const GroupedLinear& grouped) {
  return std::make_unique<DeviceLinear>(context, grouped, true);
}

std::unique_ptr<Linear> load_fused_linear(Backend& backend, const GroupedLinear& grouped) {
  return std::make_unique<DeviceLinear>(context_of(backend), grouped, false);
}

std::unique_ptr<Linear> load_matrix_linear(Backend& backend, const GroupedLinear& grouped) {
  Context& context = context_of(backend);
  return std::make_unique<DeviceLinear>(context, grouped, false, &matrix_instance(context.queue.platform()));
}

}  // namespace nybble::opencl
