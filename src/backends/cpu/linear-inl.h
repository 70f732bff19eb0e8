// All of a linear layer but the products themselves: prologue, blocking, threads and epilogue.
//
// K is cut into chunks. The prologue leaves the activations as [chunk][row], so that a pass over the rows is one
// stream. A few rows are multiplied straight from the packed weights. For more, a chunk of a panel is expanded once
// into the L1 cache, and all rows pass over it. Each output is one lane that adds its terms in the order of K, so
// neither the path, the tile nor the thread can change its bits.
//
// A Product provides:
//   kUnitBytes, kChunkInputs, kStepInputs, kDirectRows, kTileRows
//   Chunk                  one row's activations for a chunk
//   Expanded               one panel's weights for a chunk
//   store_row(...)         rounds a normalised row and spreads it over its chunks
//   multiply_packed<R>     adds to the sums of R rows, for kStepInputs of the packed weights
//   expand, multiply<R>    the same for a chunk, in two stages

#if defined(NYBBLE_CPU_LINEAR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_LINEAR_INL_H
#undef NYBBLE_CPU_LINEAR_INL_H
#else
#define NYBBLE_CPU_LINEAR_INL_H
#endif

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/input_stage.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

// The size of a Product's Expanded, which leaves half of a small L1 cache to what streams past it.
constexpr int kExpandedBytes = 16384;

HWY_INLINE Floats silu(Floats x) {
  const Floats one = hn::Set(kF32, 1);
  const Floats small = exp_nonpositive(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::Mul(x, hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), small, one)), hn::Add(one, small));
}

// Turns one row's sums for a panel into `columns` outputs. Overwrites the sums.
HWY_INLINE void finish_row(Epilogue epilogue, float* sums, int columns, float* output) {
  if (epilogue == Epilogue::kGated) {
    for (int i = 0; i < kPanelRows / 2; i += kLanes) {
      hn::Store(hn::Mul(silu(hn::Load(kF32, sums + i)), hn::Load(kF32, sums + kPanelRows / 2 + i)), kF32, sums + i);
    }
  }
  const bool adds = epilogue == Epilogue::kAccumulate;
  int i = 0;
  for (; i + kLanes <= columns; i += kLanes) {
    const Floats y = hn::Load(kF32, sums + i);
    hn::StoreU(adds ? hn::Add(hn::LoadU(kF32, output + i), y) : y, kF32, output + i);
  }
  for (; i < columns; ++i) output[i] = adds ? output[i] + sums[i] : sums[i];
}

template <typename Product>
class PanelLinear final : public Linear {
 public:
  PanelLinear(const Context& context, const LinearLayer& layer)
      : context_(context),
        pool_(context.backend.pool()),
        problem_(layer.problem),
        layout_(problem_, kLanes),
        input_stage_(context.simd, layer),
        weights_(context.workspace.allocate_weights(layout_.bytes())) {
    terms_ = pack_weights(layer, layout_, Product::kUnitBytes, pool_, weights_.get());
    // Long runs keep the prefetchers busy, and ever shorter ones let the threads end together.
    for (int first = 0; first < layout_.panels; first = runs_.back().end) {
      const int share = ceil_div(layout_.panels - first, pool_.size());
      runs_.push_back({first, first + (share <= kStreams ? share : round_up(share / 2, kStreams))});
    }
    context.workspace.reserve(sizeof(Chunk) * kSlabRows * ceil_div(layout_.inputs, Product::kChunkInputs),
                              sizeof(float) * std::max<size_t>(input_stage_.scratch_floats(), kTaskRows * kPanelRows));
  }

  void apply(const Matrix& input, const Matrix& output, int rows) override {
    for (int first = 0; first < rows; first += kSlabRows) {
      const Range slab = {first, std::min(rows, first + kSlabRows)};
      prepare(input, slab);
      multiply(output, slab);
    }
  }

  void look_up(const Matrix& output) override {
    pool_.run(context_.backend.step().rows(), [&](int row, int) {
      unpack_row(layout_, Product::kUnitBytes, weights_.get(), context_.backend.token(row), problem_.inputs,
                 output.row<float>(row));
    });
  }

 private:
  using Chunk = typename Product::Chunk;

  static constexpr int kSlabRows = 512;  // prepared at once, which bounds the scratch
  static constexpr int kTaskRows = 256;  // that share an expansion of the weights
  static constexpr int kFewRows = 32;    // up to which reading the weights takes much of the time
  static constexpr int kStreams = 4;     // a core reads a few places at once about a fifth faster than one

  void prepare(const Matrix& input, Range slab) const {
    constexpr int kRows = 4;
    pool_.run(ceil_div(slab.size(), kRows), [&](int task, int worker) HWY_ATTR {
      for (int row = task * kRows; row < std::min(slab.size(), (task + 1) * kRows); ++row) {
        float* values = input_stage_.apply(input.row<float>(slab.begin + row), context_.workspace.of_worker(worker));
        Product::store_row(problem_.scheme.activations, values, layout_.inputs,
                           context_.workspace.template shared<Chunk>() + row, slab.size());
      }
    });
  }

  void multiply(const Matrix& output, Range slab) const {
    if (slab.size() <= Product::kDirectRows) {
      pool_.run(runs_.size(), [&](int task, int worker) HWY_ATTR { multiply_run(runs_[task], slab, output, worker); });
      return;
    }
    if (slab.size() <= kFewRows) {
      pool_.run(runs_.size(), [&](int task, int worker) HWY_ATTR {
        for (int panel = runs_[task].begin; panel < runs_[task].end; ++panel) {
          multiply_panel(panel, slab, slab, output, worker);
        }
      });
      return;
    }
    // A narrow layer is cut by rows as well, until every thread has a few tasks.
    const int wanted = std::min(ceil_div(4 * pool_.size(), layout_.panels), slab.size() / kFewRows);
    const int cuts = std::max(wanted, ceil_div(slab.size(), kTaskRows));
    const int height = std::min(kTaskRows, round_up(ceil_div(slab.size(), cuts), Product::kTileRows));
    pool_.run(ceil_div(slab.size(), height) * layout_.panels, [&](int task, int worker) HWY_ATTR {
      const int first = slab.begin + task / layout_.panels * height;
      multiply_panel(task % layout_.panels, slab, {first, std::min(slab.end, first + height)}, output, worker);
    });
  }

  PanelCursor cursor_at(int panel) const { return {layout_, weights_.get() + panel * layout_.panel_bytes}; }

  void finish_sums(int panel, Range rows, float* sums, const Matrix& output) const {
    for (int i = 0; !terms_.scales.empty() && i < kPanelRows; i += kLanes) {
      const Floats scale = hn::LoadU(kF32, &terms_.scales[panel * kPanelRows + i]);
      const Floats bias = hn::LoadU(kF32, &terms_.bias[panel * kPanelRows + i]);
      for (float* sum = sums + i; sum < sums + rows.size() * kPanelRows; sum += kPanelRows) {
        hn::Store(hn::MulAdd(hn::Load(kF32, sum), scale, bias), kF32, sum);
      }
    }
    const int column = panel * layout_.columns;
    for (int row = 0; row < rows.size(); ++row) {
      finish_row(problem_.epilogue, sums + row * kPanelRows, std::min(layout_.columns, layout_.output_columns - column),
                 output.row<float>(rows.begin + row) + column);
    }
  }

  // Cuts a run of panels into streams, and reads those side by side. Prefetch instructions only slow this down.
  void multiply_run(Range run, Range rows, const Matrix& output, int worker) const {
    float* sums = context_.workspace.of_worker(worker);
    const int panel_sums = rows.size() * kPanelRows;
    const int length = ceil_div(run.size(), kStreams);
    for (int first = run.begin; first < run.begin + length; ++first) {
      const int streams = ceil_div(run.end - first, length);
      std::array<PanelCursor, kStreams> cursors;
      for (int i = 0; i < streams; ++i) cursors[i] = cursor_at(first + i * length);
      std::fill_n(sums, streams * panel_sums, 0.0F);
      with_constant<Product::kDirectRows>(rows.size(), [&](auto count) HWY_ATTR {
        multiply_streams<count()>({cursors.data(), size_t{1} * streams}, sums);
      });
      for (int i = 0; i < streams; ++i) finish_sums(first + i * length, rows, sums + i * panel_sums, output);
    }
  }

  template <int kRows>
  HWY_NOINLINE HWY_FLATTEN void multiply_streams(std::span<PanelCursor> cursors, float* sums) const {
    const Chunk* chunks = context_.workspace.template shared<Chunk>();
    for (int first = 0; first < layout_.inputs; first += Product::kChunkInputs, chunks += kRows) {
      const int inputs = std::min(Product::kChunkInputs, layout_.inputs - first);
      for (int input = 0; input < inputs; input += Product::kStepInputs) {
        float* panel_sums = sums;
        for (PanelCursor& cursor : cursors) {
          Product::template multiply_packed<kRows>(cursor, chunks, input, panel_sums);
          cursor.advance(Product::kStepInputs);
          panel_sums += kRows * kPanelRows;
        }
      }
    }
  }

  void multiply_panel(int panel, Range slab, Range rows, const Matrix& output, int worker) const {
    float* sums = context_.workspace.of_worker(worker);
    std::fill_n(sums, rows.size() * kPanelRows, 0.0F);
    PanelCursor cursor = cursor_at(panel);
    const Chunk* chunks = context_.workspace.template shared<Chunk>() + (rows.begin - slab.begin);
    for (int first = 0; first < layout_.inputs; first += Product::kChunkInputs, chunks += slab.size()) {
      multiply_expanded(cursor, std::min(Product::kChunkInputs, layout_.inputs - first), chunks, rows.size(), sums);
    }
    finish_sums(panel, rows, sums, output);
  }

  static void multiply_expanded(PanelCursor& cursor, int inputs, const Chunk* chunks, int rows, float* sums) {
    typename Product::Expanded expanded;
    const uint8_t* start = cursor.codes();
    Product::expand(cursor, inputs, expanded);
    // The next chunk of weights is fetched a little before each tile, so that the wait hides behind the products.
    const int lines =
        ceil_div(static_cast<int>(cursor.codes() - start), kCacheLine * ceil_div(rows, Product::kTileRows));
    for (int row = 0, line = 0; row < rows; row += Product::kTileRows) {
      for (const int end = line + lines; line < end; ++line) prefetch(cursor.codes(), line * kCacheLine);
      with_constant<Product::kTileRows>(rows - row, [&](auto count) HWY_ATTR {
        Product::template multiply<count()>(expanded, inputs, chunks + row, sums + row * kPanelRows);
      });
    }
  }

  Context context_;
  ThreadPool& pool_;
  LinearProblem problem_;
  PanelLayout layout_;
  InputStage input_stage_;
  std::shared_ptr<uint8_t> weights_;
  RowTerms terms_;
  std::vector<Range> runs_;  // of panels, one a task
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
