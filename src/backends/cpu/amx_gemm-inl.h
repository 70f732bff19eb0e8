// cpu_amx for more than a few rows: a TileTask on AMX's tiles.
//
// A step is one chunk of one panel. Its weights lie expanded to bf16 in the L1 cache, and the rows pass over them 16 at
// a time, from the L2 cache. Between the tiles' instructions the vectors scale the sums of the 16 rows before, and
// behind the last rows they expand the next step's weights into the places that have just been read. So no load of a
// tile waits for a store. The caches bound many rows, and the expansion a few.

#if defined(NYBBLE_CPU_AMX_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_AMX_GEMM_INL_H
#undef NYBBLE_CPU_AMX_GEMM_INL_H
#else
#define NYBBLE_CPU_AMX_GEMM_INL_H
#endif

#include "backends/cpu/amx_tiles.h"
#include "backends/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

constexpr int kBlockPairs = kBlockInputs / 2;
template <Element kElement>
constexpr int kChunkBlocks = amx_chunk_inputs(kElement) / kBlockInputs;

// One row's activations for a chunk.
template <int kBlocks>
struct alignas(kVectorBytes) AmxChunk {
  uint16_t codes[kBlocks][kBlockInputs];
  float scale;
  // For the vectors' integer dot products.
  int32_t corrections[kBlocks];
  uint16_t units[kBlocks];  // in bf16
};

// How many powers of two an MX block's scale may lie below its chunk's largest, and the last bit of an activation below
// the largest of those. Narrow weights end at 2^-16, so none of their products is subnormal.
constexpr int kMaxDrop = 64;
constexpr int kMaxInputDrop = 46;

// A chunk's sums are scaled once, by the largest scale of its blocks. Only those of MX differ.
template <int kBlocks>
struct ChunkScales {
  HWY_INLINE void add(const PanelCursor& cursor, int block) {
    cursor.load_scales(0, of_block[block]);
    NYBBLE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      largest[v] = block == 0 ? of_block[0][v] : hn::Max(largest[v], of_block[block][v]);
  }

  // How many powers of two an MX block lies below that.
  HWY_INLINE Ints drop(int block, int v) const {
    const auto exponent = [](Floats scale) HWY_ATTR { return hn::ShiftRight<23>(hn::BitCast(kI32, scale)); };
    return hn::Min(hn::Sub(exponent(largest[v]), exponent(of_block[block][v])), hn::Set(kI32, kMaxDrop));
  }

  Floats largest[kPanelVectors];
  Floats of_block[kBlocks][kPanelVectors];
};

// How a chunk's sum joins its total, on the tiles and on the vectors alike.
HWY_INLINE void add_scaled(Floats sum, Floats weight_scales, float input_scale, float* total) {
  const Floats scales = hn::Mul(weight_scales, hn::Set(kF32, input_scale));
  hn::Store(hn::MulAdd(sum, scales, hn::Load(kF32, total)), kF32, total);
}

// The latest blocks of a panel, as the tiles take them. An MX block's drop goes into the exponents of its weights. With
// kStreams each block is used once, so fewer are kept, and later ones are fetched straight into the L1 cache.
template <Element kElement, bool kStreams>
class ChunkWeights {
 public:
  static constexpr int kSlots = kStreams ? 4 : kChunkBlocks<kElement>;

  // The last chunk's weights stay until expand() replaces them.
  HWY_INLINE void start(PanelCursor cursor, int blocks) {
    if constexpr (kIsStored) {
      for (Floats& scale : scales_.largest) scale = hn::Set(kF32, 1);
      return;
    }
    is_mx_ = kElement != Element::kInt4 && cursor.is_mx();
    for (int block = 0; block < (is_mx_ ? blocks : 1); ++block, cursor.advance(kBlockInputs))
      scales_.add(cursor, block);
  }

  // Moves the cursor past the block.
  HWY_INLINE void expand(PanelCursor& cursor, int block) {
    constexpr int kLead = 4 * kStreamLead;
    constexpr int kLines = kStreams ? bit_width(kElement) + 1 : 0;  // of a vector, with room for a header
    stored_[block % kSlots] = cursor.codes();
    for (int v = 0; v < kPanelVectors && !kIsStored; ++v) {
      PairWeights<kElement> weights;
      weights.start(cursor, v);
      NYBBLE_UNROLL
      for (int line = 0; line < kLines; ++line) prefetch(cursor.codes(), kLead + (v * kLines + line) * kCacheLine);
      const Ints drop = is_mx_ ? scales_.drop(block, v) : hn::Zero(kI32);
      const Words both = hn::BitCast(kU16, hn::Or(hn::ShiftLeft<7>(drop), hn::ShiftLeft<23>(drop)));
      // All loads of a unit come before its stores, which for all the compiler knows may change it.
      Ints steps[kBlockPairs];
      NYBBLE_UNROLL
      for (int step = 0; step < kBlockPairs; ++step) steps[step] = lowered(hn::BitCast(kU16, weights.load(step)), both);
      NYBBLE_UNROLL
      for (int step = 0; step < kBlockPairs; ++step) expanded_[block % kSlots][v][step] = steps[step];
    }
    cursor.advance(kBlockInputs);
  }

  HWY_INLINE amx::BlockWeights of(int block) const {
    if constexpr (kIsStored) return {stored_[block % kSlots], kVectorBytes, kUnitStride};
    return {reinterpret_cast<const uint8_t*>(expanded_[block % kSlots]), sizeof expanded_[0][0], kVectorBytes};
  }
  HWY_INLINE Floats scales(int v) const { return scales_.largest[v]; }

 private:
  static constexpr int kBlocks = kChunkBlocks<kElement>;
  static constexpr bool kIsStored = kElement == Element::kBF16;  // as tiles already

  // Zero stays zero. Only FP8 gives it a sign.
  static HWY_INLINE Ints lowered(Words pairs, Words drop) {
    if constexpr (kElement == Element::kInt4) return hn::BitCast(kI32, pairs);
    if constexpr (bit_width(kElement) < 8) return hn::BitCast(kI32, hn::SaturatedSub(pairs, drop));
    const __mmask32 not_zero = _mm512_test_epi16_mask(pairs.raw, hn::Set(kU16, 0x7FFF).raw);
    return Ints{_mm512_maskz_sub_epi16(not_zero, pairs.raw, drop.raw)};
  }

  Ints expanded_[kIsStored ? 1 : kSlots][kPanelVectors][kBlockPairs];
  ChunkScales<kBlocks> scales_;
  const uint8_t* stored_[kSlots];
  bool is_mx_ = false;
};

// A step of a task. Steps go by chunk, then by panel, and then by spans of as many chunks as stay in the L2 cache.
template <int kBlocks>
class TileStep {
 public:
  using Chunk = AmxChunk<kBlocks>;
  static constexpr int kInputs = kBlocks * kBlockInputs;

  explicit TileStep(const TileTask<Chunk>& task)
      : task_(&task),
        chunks_(ceil_div(task.layout.inputs, kInputs)),
        span_(ceil_div(chunks_, ceil_div<size_t>(sizeof(Chunk) * task.rows * chunks_, amx::kCachedBytes))),
        bytes_(task.layout.panel_bytes * kInputs / task.layout.inputs) {}

  bool exists() const { return chunk_ < chunks_; }
  int panel() const { return panel_; }
  int blocks() const { return std::min(kBlocks, task_->layout.inputs / kBlockInputs - chunk_ * kBlocks); }
  const Chunk* inputs() const { return task_->chunks + chunk_ * task_->chunk_stride; }
  float* sums() const { return task_->sums + panel_ * task_->rows * kPanelRows; }

  // For about where its weights are.
  amx::Prefetcher<2> prefetcher(int turns) const {
    if (!exists()) return {nullptr, 0, 1};
    return {task_->weights + panel_ * task_->layout.panel_bytes + chunk_ * bytes_, bytes_, turns};
  }

  // Only the first panel finds its inputs outside the L2 cache.
  amx::Prefetcher<2> input_prefetcher(int turns) const {
    if (!exists() || panel_ > 0) return {nullptr, 0, 1};
    return {inputs(), sizeof(Chunk) * task_->rows, turns};
  }

  void advance() {
    if (++chunk_ < std::min(chunks_, first_ + span_)) return;
    if (++panel_ == task_->panels) panel_ = 0, first_ += span_;
    chunk_ = first_;
  }

 private:
  const TileTask<Chunk>* task_;
  int chunks_;
  int span_;
  size_t bytes_;
  int first_ = 0;  // of the span
  int panel_ = 0;
  int chunk_ = 0;
};

// Sums that the tiles have stored, and that the vectors have yet to scale.
template <int kBlocks>
struct UnscaledSums {
  // A part goes with each block.
  HWY_INLINE void add_part(int part, const float* made) const {
    constexpr int kRows = amx::kTileRows / kBlocks;
    NYBBLE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int row = part * kRows + i;
      if (row >= rows) return;
      NYBBLE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const int at = row * kPanelRows + v * kLanes;
        add_scaled(hn::Load(kF32, made + at), scales[v], chunks[row].scale, totals + at);
      }
    }
  }

  Floats scales[kPanelVectors];
  const AmxChunk<kBlocks>* chunks;
  float* totals;
  int rows;
};

// kStreams is for narrow weights against one tile of rows.
template <Element kElement, bool kStreams>
HWY_NOINLINE HWY_FLATTEN void multiply_task(const TileTask<AmxChunk<kChunkBlocks<kElement>>>& task) {
  constexpr int kBlocks = kChunkBlocks<kElement>;
  constexpr int kLead = ChunkWeights<kElement, kStreams>::kSlots;  // of a block's expansion, in blocks
  // In steps. Expansion takes the weights one step early.
  constexpr int kPrefetchLead = kElement == Element::kBF16 ? 1 : 2;
  const amx::Tiles configured(amx::kTileBytes, std::min(task.rows, amx::kTileRows));
  std::array<PanelCursor, kMaxTilePanels> cursors;
  for (int i = 0; i < task.panels; ++i) cursors[i] = {task.layout, task.weights + i * task.layout.panel_bytes};
  TileStep step(task);
  TileStep far = step;
  for (int i = 0; i < kPrefetchLead; ++i, far.advance()) far.prefetcher(1).turn();
  ChunkWeights<kElement, kStreams> weights;
  weights.start(cursors[0], step.blocks());
  for (int block = 0; block < std::min(kLead, step.blocks()); ++block) weights.expand(cursors[0], block);

  alignas(kVectorBytes) float made[amx::kTileRows * kPanelRows];
  UnscaledSums<kBlocks> unscaled{};
  for (TileStep next = step; step.exists(); step = next, far.advance()) {
    next.advance();
    const int turns = kBlocks * ceil_div(task.rows, amx::kTileRows);
    amx::Prefetcher<2> ahead = far.prefetcher(turns);
    amx::Prefetcher<2> next_inputs = next.input_prefetcher(turns);
    const Floats scales[] = {weights.scales(0), weights.scales(1), weights.scales(2), weights.scales(3)};
    const int blocks = step.blocks();
    for (int row = 0; row < task.rows; row += amx::kTileRows) {
      const auto* inputs = step.inputs() + row;
      const int expansions = row + amx::kTileRows >= task.rows && next.exists() ? next.blocks() : 0;
      const auto take_block = [&]<int kBlock>() HWY_ATTR {
        if (kBlock < blocks) amx::add_block<kBlock>(inputs->codes[kBlock], sizeof *inputs, weights.of(kBlock));
        if (!kStreams) ahead.turn();
        next_inputs.turn();
        unscaled.add_part(kBlock, made);
        if (kBlock == kBlocks - 1) amx::store_sums(made);
        constexpr int kLater = kBlock + kLead;
        if (kLater == kBlocks && expansions > 0) weights.start(cursors[next.panel()], expansions);
        if (kLater < kBlocks ? kLater < blocks : kLater - kBlocks < expansions)
          weights.expand(cursors[(kLater < kBlocks ? step : next).panel()], kLater % kBlocks);
      };
      amx::clear_sums();
      [&]<int... kAll>(std::integer_sequence<int, kAll...>)
          HWY_ATTR { (take_block.template operator()<kAll>(), ...); }(std::make_integer_sequence<int, kBlocks>());
      unscaled = {
          {scales[0], scales[1], scales[2], scales[3]}, inputs, step.sums() + row * kPanelRows, task.rows - row};
    }
  }
  for (int part = 0; part < kBlocks; ++part) unscaled.add_part(part, made);
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
