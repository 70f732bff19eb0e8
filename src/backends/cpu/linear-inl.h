// All of a linear layer but the micro-kernel: prologue, blocking, threads and epilogue.
//
// K is cut into chunks. The prologue leaves the activations as [chunk][row], so that a pass over the rows is one
// stream. A few rows are multiplied straight from the packed weights. For more, a chunk of a panel is expanded once
// into the L1 cache, and all rows pass over it. Each output is one lane that adds its terms in the order of K, so
// neither the path, the tile nor the thread can change its bits.
//
// A grouped GEMM runs the same way: each expert's pairs are a batch, and all batches share each parallel phase.
//
// A MicroKernel provides:
//   kUnitBytes, kChunkInputs, kStepInputs, kDirectRows, kTileRows
//   Chunk                  one row's activations for a chunk
//   Expanded               one panel's weights for a chunk
//   store_row(...)         rounds a normalised row and spreads it over its chunks
//   multiply_packed<R>     adds to the sums of R rows, for kStepInputs of the packed weights
//   expand, multiply<R>    the same for a chunk, in two stages; the second paces a Lookahead
//   kLeastAmxRows          from which AMX takes a batch, or 0. Unless 0:
//   kBlockBytes, multiply_on_amx   a chunk for any count of rows, given where their next chunk is
//
// That of cpu_amx leaves all but a few rows to the tiles. In place of Expanded and the code for many rows:
//   multiply_on_tiles      a whole TileTask
//   Terms<R>, add_terms    what multiply_packed leaves for the end of a chunk, and that end
//   Mode                   sets the thread's floating-point mode while it lives

#if defined(NYBBLE_CPU_LINEAR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_LINEAR_INL_H
#undef NYBBLE_CPU_LINEAR_INL_H
#else
#define NYBBLE_CPU_LINEAR_INL_H
#endif

#include <array>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "backends/cpu/amx.h"
#include "backends/cpu/input_stage.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/panels-inl.h"
#include "backends/cpu/rounding-inl.h"
#include "base/error.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

// The size of a MicroKernel's Expanded, which leaves half of a small L1 cache to what streams past it.
constexpr int kExpandedBytes = 16384;

HWY_INLINE Floats gated(const Gating& gating, Floats gate, Floats up) {
  const Floats one = hn::Set(kF32, 1);
  const Floats x = at_most(gate, gating.limit);
  const Floats cube = hn::Mul(hn::Mul(hn::Mul(hn::Set(kF32, gating.cubic), x), x), x);
  const Floats scaled = hn::Mul(hn::Add(x, cube), hn::Set(kF32, gating.alpha));
  const Floats small = exp_nonpositive(hn::Neg(hn::Abs(scaled)));
  const Floats opened =
      hn::Div(hn::Mul(x, hn::IfThenElse(hn::Lt(scaled, hn::Zero(kF32)), small, one)), hn::Add(one, small));
  return hn::Mul(opened,
                 hn::Sub(hn::Set(kF32, gating.offset), at_most(hn::Neg(at_most(up, gating.limit)), gating.limit)));
}

// Turns one row's sums for a panel into `columns` outputs. Overwrites the sums.
HWY_INLINE void finish_row(const LinearProblem& problem, float* sums, int columns, float* output) {
  const Epilogue epilogue = problem.epilogue;
  if (epilogue == Epilogue::kGated) {
    for (int i = 0; i < kPanelRows / 2; i += kLanes) {
      hn::Store(gated(problem.gating, hn::Load(kF32, sums + i), hn::Load(kF32, sums + kPanelRows / 2 + i)), kF32,
                sums + i);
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

// Some panels against some rows, over all the inputs.
template <typename Chunk>
struct TileTask {
  const PanelLayout& layout;
  const uint8_t* weights;  // of the first panel
  int panels;
  const Chunk* chunks;  // the first row's first
  int chunk_stride;
  int rows;
  float* sums;  // [panel][row][output]
};
constexpr int kMaxTilePanels = 16;

template <typename MicroKernel>
class PanelLinear final : public Linear {
 public:
  PanelLinear(const Context& context, const GroupedLinear& grouped)
      : context_(context),
        pool_(context.backend.pool()),
        problem_(grouped.problem()),
        layout_(problem_, kLanes),
        routed_(grouped.routing.has_value()),
        pairs_an_input_(grouped.pairs_an_input()),
        members_(grouped.members.size()) {
    for (const int index : grouped.present()) {
      const LinearLayer layer = grouped.member(index);
      Member& member = members_[index].emplace(Member{{context.simd, layer},
                                                      layer.problem.scheme.activations,
                                                      context.workspace.allocate_weights(layout_.bytes())});
      member.terms = pack_weights(layer, layout_, MicroKernel::kUnitBytes, pool_, member.weights.get());
      context.workspace.reserve(
          sizeof(Chunk) * (kSlabRows * chunks_a_row() + amx::kTileRows),
          sizeof(float) * std::max<size_t>(member.input_stage.scratch_floats(), kTaskSums * kPanelRows));
    }
    cut_runs(1);  // the most runs, so that no step allocates
    batches_.reserve(members_.size());
  }

  void apply(const Matrix& input, const Matrix& output, int tokens) override {
    use(tiles[bucket_of(tokens)]);
    int filled = 0;
    for (size_t index = 0; index < members_.size(); ++index) {
      if (!members_[index]) continue;
      const Range places = routed_ ? context_.backend.routes().of(index) : Range{0, tokens};
      for (int first = places.begin; first < places.end; first += kSlabRows) {
        const int rows = std::min(kSlabRows, places.end - first);
        if (filled + rows > kSlabRows) run_batches(input, output, std::exchange(filled, 0));
        add_batch(*members_[index], first, rows, std::exchange(filled, filled + rows));
      }
    }
    run_batches(input, output, filled);
  }

  void look_up(const Matrix& output, int first_token) override {
    context_.backend.look_up({first_token, first_token + problem_.outputs}, output, [&](int row, float* values) {
      unpack_row(layout_, MicroKernel::kUnitBytes, members_[0]->weights.get(), row, problem_.inputs, values);
    });
  }

  // Few rows have a choice of how many panels are read side by side, and many of how many share an expansion.
  std::vector<Tile> legal_tiles(int tokens) const override {
    std::vector<Tile> legal;
    for (const int streams : kStreamCounts) {
      if (tokens <= MicroKernel::kDirectRows) legal.push_back({streams * kPanelRows, MicroKernel::kDirectRows});
    }
    for (const int rows : kTaskRowCounts) {
      if (tokens > kTaskRowCounts.front() && rows < 2 * tokens) legal.push_back({kPanelRows, rows});
    }
    return legal;
  }

 private:
  using Chunk = typename MicroKernel::Chunk;

  static constexpr int kSlabRows = 512;  // prepared at once, which bounds the scratch
  static constexpr int kFewRows = 32;    // up to which reading the weights takes much of the time
  static constexpr std::array kTaskRowCounts = {64, 128, 256, kSlabRows};
  static constexpr int kUsualTaskRows = 256;
  static constexpr bool kIsCpuAmx = requires { &MicroKernel::multiply_on_tiles; };
  static constexpr int kTaskSums = (kIsCpuAmx ? 4 : 1) * kSlabRows;  // rows times panels

  struct Member {
    InputStage input_stage;
    std::optional<ActivationRounding> rounding;
    std::shared_ptr<uint8_t> weights;
    RowTerms terms;
  };

  // Rows of the slab that meet the same weights.
  struct Batch {
    const Member* member;
    int first_place;  // among the sorted pairs, or else the tokens
    int rows;
    int first_in_slab;
    int height;  // of a task, where there are many rows
    int runs;    // of panels, that those are cut into; 0 for few rows
    int end_task;
  };

  bool takes_amx(int rows) const {
    return MicroKernel::kLeastAmxRows > 0 && context_.simd.has_amx && rows >= MicroKernel::kLeastAmxRows;
  }

  void use(Tile tile) {
    const auto* legal = std::ranges::find(kStreamCounts, tile.outputs, [](int count) { return count * kPanelRows; });
    // The CPUs that have AMX read two streams fastest.
    const int usual = kIsCpuAmx ? 2 : usual_streams();
    const int streams = legal != kStreamCounts.end() && tile.rows == MicroKernel::kDirectRows ? *legal : usual;
    if (streams != streams_) cut_runs(streams);
    const bool tall = tile.outputs == kPanelRows && std::ranges::count(kTaskRowCounts, tile.rows) > 0;
    task_rows_ = tall ? tile.rows : kUsualTaskRows;
    if constexpr (MicroKernel::kLeastAmxRows > 0 && !kIsCpuAmx) {
      if (!tall && context_.simd.has_amx) task_rows_ = amx::task_rows(sizeof(Chunk) * chunks_a_row());
    }
  }

  // Long runs keep the prefetchers busy, and ever shorter ones let the threads end together.
  void cut_runs(int streams) {
    streams_ = streams;
    runs_.clear();
    for (int first = 0; first < layout_.panels; first = runs_.back().end) {
      const int share = ceil_div(layout_.panels - first, pool_.size());
      runs_.push_back({first, first + (share <= streams ? share : round_up(share / 2, streams))});
    }
  }

  int chunks_a_row() const { return ceil_div(layout_.inputs, MicroKernel::kChunkInputs); }
  Chunk* chunks_of(const Batch& batch) const {
    return context_.workspace.template shared<Chunk>() + batch.first_in_slab * chunks_a_row();
  }
  int output_row(const Batch& batch, int row) const {
    return routed_ ? context_.backend.routes().pairs[batch.first_place + row] : batch.first_place + row;
  }

  // cpu_amx multiplies faster than the L3 cache gives it inputs, so there several panels share each read of them, as
  // long as that leaves every thread a few tasks.
  int count_runs(int rows, int height) const {
    if (rows <= (kIsCpuAmx ? MicroKernel::kDirectRows : kFewRows)) return 0;
    if (!kIsCpuAmx) return layout_.panels;
    const int tasks = (rows <= amx::kTileRows ? 8 : 2) * pool_.size();
    // An expert has its fellows' tasks beside it.
    const int others = ceil_div(rows, height) * (routed_ ? 4 : 1);
    const int least = ceil_div(layout_.panels, std::min(kMaxTilePanels, kTaskSums / height));
    return std::clamp(ceil_div(tasks, others), least, layout_.panels);
  }

  void add_batch(const Member& member, int first_place, int rows, int first_in_slab) {
    // A narrow layer is cut by rows as well, until every thread has a few tasks.
    const int wanted = std::min(ceil_div(4 * pool_.size(), layout_.panels), rows / kFewRows);
    const int cuts = std::max(wanted, ceil_div(rows, task_rows_));
    const int height =
        std::min(task_rows_, round_up(ceil_div(rows, cuts), takes_amx(rows) ? amx::kTileRows : MicroKernel::kTileRows));
    const int runs = count_runs(rows, height);
    const int tasks = runs == 0 ? static_cast<int>(runs_.size()) : ceil_div(rows, height) * runs;
    context_.work.bytes += static_cast<double>(layout_.bytes());
    context_.work.products += 1.0 * rows * problem_.outputs * problem_.inputs;
    batches_.push_back({&member, first_place, rows, first_in_slab, height, runs,
                        tasks + (batches_.empty() ? 0 : batches_.back().end_task)});
  }

  void run_batches(const Matrix& input, const Matrix& output, int rows) {
    // No thread reads weights meanwhile, so a few rows are spread as widely as they can be.
    const int each = std::clamp(rows / pool_.size(), 1, 4);
    pool_.run(ceil_div(rows, each), [&](int task, int worker) HWY_ATTR {
      for (int in_slab = task * each; in_slab < std::min(rows, (task + 1) * each); ++in_slab) {
        const Batch& batch = *(std::ranges::upper_bound(batches_, in_slab, {}, &Batch::first_in_slab) - 1);
        const int row = in_slab - batch.first_in_slab;
        for (int chunk = 0; batch.runs > 0 && chunk < chunks_a_row(); ++chunk)
          prefetch_to_write(chunks_of(batch) + chunk * batch.rows + row, sizeof(Chunk));
        float* values = batch.member->input_stage.apply(input.row<float>(output_row(batch, row) / pairs_an_input_),
                                                        context_.workspace.of_worker(worker));
        MicroKernel::store_row(batch.member->rounding, values, layout_.inputs, chunks_of(batch) + row, batch.rows);
      }
    });
    pool_.run(batches_.empty() ? 0 : batches_.back().end_task, [&](int task, int worker) HWY_ATTR {
      const auto batch = std::ranges::upper_bound(batches_, task, {}, &Batch::end_task);
      multiply(*batch, task - (batch == batches_.begin() ? 0 : batch[-1].end_task), output, worker);
    });
    batches_.clear();
  }

  void multiply(const Batch& batch, int task, const Matrix& output, int worker) const {
    if (batch.rows <= MicroKernel::kDirectRows) return multiply_run(batch, runs_[task], output, worker);
    if (batch.runs > 0) {
      const int first = task / batch.runs * batch.height;
      const auto start_of = [&](int run) { return static_cast<int>(int64_t{run} * layout_.panels / batch.runs); };
      return multiply_panels(batch, {start_of(task % batch.runs), start_of(task % batch.runs + 1)},
                             {first, std::min(batch.rows, first + batch.height)}, output, worker);
    }
    for (int panel = runs_[task].begin; panel < runs_[task].end; ++panel)
      multiply_panels(batch, {panel, panel + 1}, {0, batch.rows}, output, worker);
  }

  const uint8_t* weights_of(const Batch& batch, int panel) const {
    return batch.member->weights.get() + panel * layout_.panel_bytes;
  }

  void finish_sums(const Batch& batch, int panel, Range rows, float* sums, const Matrix& output) const {
    const RowTerms& terms = batch.member->terms;
    for (int i = 0; !terms.scales.empty() && i < kPanelRows; i += kLanes) {
      const Floats scale = hn::LoadU(kF32, &terms.scales[panel * kPanelRows + i]);
      const Floats bias = hn::LoadU(kF32, &terms.bias[panel * kPanelRows + i]);
      for (float* sum = sums + i; sum < sums + rows.size() * kPanelRows; sum += kPanelRows) {
        hn::Store(hn::MulAdd(hn::Load(kF32, sum), scale, bias), kF32, sum);
      }
    }
    const int column = panel * layout_.columns;
    const int columns = std::min(layout_.columns, layout_.output_columns - column);
    const auto output_of = [&](int row) { return output.row<float>(output_row(batch, rows.begin + row)) + column; };
    constexpr int kLead = 8;
    for (int row = 0; row < rows.size(); ++row) {
      if (row + kLead < rows.size()) prefetch_to_write(output_of(row + kLead), sizeof(float) * columns);
      finish_row(problem_, sums + row * kPanelRows, columns, output_of(row));
    }
  }

  // Cuts a run of panels into streams, and reads those side by side.
  void multiply_run(const Batch& batch, Range run, const Matrix& output, int worker) const {
    float* sums = context_.workspace.of_worker(worker);
    const int panel_sums = batch.rows * kPanelRows;
    const int length = ceil_div(run.size(), streams_);
    for (int first = run.begin; first < run.begin + length; ++first) {
      const int streams = ceil_div(run.end - first, length);
      std::array<PanelCursor, kStreamCounts.back()> cursors;
      for (int i = 0; i < streams; ++i) cursors[i] = {layout_, weights_of(batch, first + i * length)};
      std::fill_n(sums, streams * panel_sums, 0.0F);
      const std::span used(cursors.data(), streams);
      with_constant<MicroKernel::kDirectRows>(
          batch.rows, [&](auto count) HWY_ATTR { multiply_streams<count()>(used, chunks_of(batch), sums); });
      for (int i = 0; i < streams; ++i)
        finish_sums(batch, first + i * length, {0, batch.rows}, sums + i * panel_sums, output);
    }
  }

  template <int kRows>
  HWY_NOINLINE HWY_FLATTEN void multiply_streams(std::span<PanelCursor> cursors, const Chunk* chunks,
                                                 float* sums) const {
    if constexpr (kIsCpuAmx) {
      [[maybe_unused]] const typename MicroKernel::Mode mode;
      std::array<typename MicroKernel::template Terms<kRows>, kStreamCounts.back()> terms;
      for (int first = 0; first < layout_.inputs; first += MicroKernel::kChunkInputs, chunks += kRows) {
        multiply_chunk<kRows>(cursors, first, chunks, terms.data(), 1);
        for (size_t i = 0; i < cursors.size(); ++i)
          MicroKernel::add_terms(terms[i], chunks, sums + i * kRows * kPanelRows);
      }
    } else {
      for (int first = 0; first < layout_.inputs; first += MicroKernel::kChunkInputs, chunks += kRows)
        multiply_chunk<kRows>(cursors, first, chunks, sums, kRows * kPanelRows);
    }
  }

  // Each stream's results lie `stride` after the last one's.
  template <int kRows>
  HWY_INLINE void multiply_chunk(std::span<PanelCursor> cursors, int first, const Chunk* chunks, auto* results,
                                 int stride) const {
    const int inputs = std::min(MicroKernel::kChunkInputs, layout_.inputs - first);
    const int step_bytes = streams_ == 1 ? 0 : step_bytes_;
    // cpu_amx asks for the codes itself.
    const int own_bytes = kIsCpuAmx ? MicroKernel::kStepInputs * layout_.input_bytes : 0;
    for (int input = 0; input < inputs; input += MicroKernel::kStepInputs) {
      auto* own = results;
      for (PanelCursor& cursor : cursors) {
        for (int line = own_bytes; line < step_bytes; line += kCacheLine) prefetch(cursor.codes(), kStreamLead + line);
        MicroKernel::template multiply_packed<kRows>(cursor, chunks, input, own);
        cursor.advance(MicroKernel::kStepInputs);
        own += stride;
      }
    }
  }

  void multiply_panels(const Batch& batch, Range panels, Range rows, const Matrix& output, int worker) const {
    float* sums = context_.workspace.of_worker(worker);
    // AMX fills whole tiles.
    std::fill_n(sums, round_up(panels.size() * rows.size(), takes_amx(batch.rows) ? amx::kTileRows : 1) * kPanelRows,
                0.0F);
    if constexpr (kIsCpuAmx) {
      MicroKernel::multiply_on_tiles({layout_, weights_of(batch, panels.begin), panels.size(),
                                      chunks_of(batch) + rows.begin, batch.rows, rows.size(), sums});
    } else if (!takes_amx(batch.rows)) {
      multiply_panel<false>(batch, panels.begin, rows, sums);
    } else if constexpr (MicroKernel::kLeastAmxRows > 0) {
      const amx::Tiles configured(MicroKernel::kBlockBytes);
      multiply_panel<true>(batch, panels.begin, rows, sums);
    }
    for (int i = 0; i < panels.size(); ++i)
      finish_sums(batch, panels.begin + i, rows, sums + i * rows.size() * kPanelRows, output);
  }

  template <bool kOnAmx>
  void multiply_panel(const Batch& batch, int panel, Range rows, float* sums) const {
    PanelCursor cursor(layout_, weights_of(batch, panel));
    const Chunk* chunks = chunks_of(batch) + rows.begin;
    for (int first = 0; first < layout_.inputs; first += MicroKernel::kChunkInputs, chunks += batch.rows) {
      const int inputs = std::min(MicroKernel::kChunkInputs, layout_.inputs - first);
      if constexpr (kOnAmx) {
        const Chunk* next = first + inputs < layout_.inputs ? chunks + batch.rows : chunks;
        MicroKernel::multiply_on_amx(cursor, inputs, chunks, next, rows.size(), sums);
      } else {
        multiply_expanded(cursor, inputs, chunks, rows.size(), sums);
      }
    }
  }

  static void multiply_expanded(PanelCursor& cursor, int inputs, const Chunk* chunks, int rows, float* sums) {
    typename MicroKernel::Expanded expanded;
    const uint8_t* start = cursor.codes();
    MicroKernel::expand(cursor, inputs, expanded);
    // The wait for the next chunk of weights hides behind the arithmetic.
    const int tile_bytes = ceil_div(static_cast<int>(cursor.codes() - start), ceil_div(rows, MicroKernel::kTileRows));
    for (int row = 0; row < rows; row += MicroKernel::kTileRows) {
      const Lookahead ahead(cursor.codes(), row / MicroKernel::kTileRows * tile_bytes, tile_bytes);
      with_constant<MicroKernel::kTileRows>(rows - row, [&](auto count) HWY_ATTR {
        MicroKernel::template multiply<count()>(expanded, inputs, chunks + row, sums + row * kPanelRows, ahead);
      });
    }
  }

  Context context_;
  ThreadPool& pool_;
  LinearProblem problem_;
  PanelLayout layout_;
  int step_bytes_ = ceil_div(layout_.panel_bytes * MicroKernel::kStepInputs, layout_.inputs);
  bool routed_;
  int pairs_an_input_;
  std::vector<std::optional<Member>> members_;
  int streams_ = 1;
  int task_rows_ = kUsualTaskRows;
  std::vector<Range> runs_;  // of panels, one a task
  std::vector<Batch> batches_;
};

// Loads a layer with the MicroKernel of its weights' element.
template <template <Element> typename MicroKernel, Element kElement, Element... kOthers>
std::unique_ptr<Linear> load_by_element(const Context& context, const GroupedLinear& grouped) {
  const Element element = grouped.problem().scheme.weights.element;
  if (element == kElement) return std::make_unique<PanelLinear<MicroKernel<kElement>>>(context, grouped);
  if constexpr (sizeof...(kOthers) > 0) return load_by_element<MicroKernel, kOthers...>(context, grouped);
  fail("the kernel does not take {} weights", to_string(element));
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
