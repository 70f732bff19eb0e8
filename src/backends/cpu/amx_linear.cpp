// cpu_amx: products of bf16 on Intel's AMX, for any count of rows.
//
// The tiles and the vectors do not work at the same time, so the vectors must have little to do. A chunk of 128 inputs
// of a panel is expanded to bf16, the tiles sum all of it for 16 rows, and only then are the sums scaled. The scales of
// MX blocks are powers of two, and go into the operands' exponents.
//
// The weights lie in the panels of packing.h. Reading and expanding them bounds a few rows, and the caches bound many.

#include "backends/cpu/code_tables.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"
#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/amx_linear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET == HWY_AVX3
#include "backends/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

using AmxTiles = BlockTiles<Bf16Dot, kBlockInputs, true>;
static_assert(AmxTiles::kChunkInputs == kAmxChunkInputs);

// Asks for two ranges of memory in even turns, since a burst would stall the core. Unless they are `near`, they come
// only as far as the L2 cache.
class Prefetches {
 public:
  HWY_INLINE Prefetches(Ahead weights, Ahead inputs, int turns, bool near)
      : ranges_{weights, inputs}, turns_(turns), near_(near) {}

  HWY_INLINE void turn() {
    NYBBLE_UNROLL
    for (int i = 0; i < 2; ++i) {
      for (owed_[i] += ranges_[i].bytes; owed_[i] > 0; owed_[i] -= turns_ * kCacheLine, done_[i] += kCacheLine) {
        const int offset = ranges_[i].offset + done_[i];
        near_ ? prefetch(ranges_[i].base, offset) : prefetch_far(ranges_[i].base, offset);
      }
    }
  }

 private:
  Ahead ranges_[2];
  int turns_;
  bool near_;
  int owed_[2] = {};  // in bytes times turns
  int done_[2] = {};
};

// One chunk of a panel as the tiles take it.
template <Element kElement>
class ChunkWeights {
 public:
  // Of an MX block, the scale is the chunk's largest, and its weights' exponents are lower by what is left.
  HWY_INLINE ChunkWeights(const PanelCursor& start, int blocks) : stored_(start.codes()) {
    if constexpr (kIsStored) {
      for (Floats& scale : scales_) scale = hn::Set(kF32, 1);
      return;
    }
    start.load_scales(0, scales_);
    is_mx_ = start.is_mx();
    PanelCursor cursor = start;
    for (int block = 0; is_mx_ && block < blocks; ++block, cursor.advance(kBlockInputs)) {
      cursor.load_scales(0, expanded_.scales[block]);
      NYBBLE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) scales_[v] = hn::Max(scales_[v], expanded_.scales[block][v]);
    }
  }

  // Moves the cursor past the block.
  HWY_INLINE void expand(PanelCursor& cursor, int block, Prefetches& ahead) {
    for (int v = 0; v < kPanelVectors && !kIsStored; ++v) {
      ahead.turn();
      PairWeights<kElement> weights;
      weights.start(cursor, v);
      const Words drop = kElement != Element::kInt4 && is_mx_ ? drop_of(block, v) : hn::Zero(kU16);
      NYBBLE_UNROLL
      for (int step = 0; step < AmxTiles::kSteps; ++step)
        expanded_.weights[block][v].steps[step] = lowered(hn::BitCast(kU16, weights.load(step)), drop);
    }
    cursor.advance(kBlockInputs);
  }

  HWY_INLINE amx::BlockWeights of(int block) const {
    if constexpr (kIsStored) return {stored_ + block * AmxTiles::kSteps * kUnitStride, kVectorBytes, kUnitStride};
    return {expanded_.weights[block], sizeof(AmxTiles::ExpandedVector), kVectorBytes};
  }

  // Adds the tiles' sums of some rows to their totals.
  HWY_INLINE void add_scaled(const float* made, const AmxTiles::Chunk* chunks, int rows, float* sums) const {
    for (int row = 0; row < rows; ++row, made += kPanelRows, sums += kPanelRows) {
      const Floats of_row = hn::Set(kF32, chunks[row].scales[0]);
      NYBBLE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const int at = v * kLanes;
        hn::Store(hn::MulAdd(hn::Load(kF32, made + at), hn::Mul(scales_[v], of_row), hn::Load(kF32, sums + at)), kF32,
                  sums + at);
      }
    }
  }

 private:
  static constexpr bool kIsStored = kElement == Element::kBF16;  // as tiles already
  // Which keeps the exponent of every element above zero.
  static constexpr int kMaxDrop = 110;

  // In the exponents of both halves of a lane.
  HWY_INLINE Words drop_of(int block, int v) const {
    const auto exponent = [](Floats scale) HWY_ATTR { return hn::ShiftRight<23>(hn::BitCast(kI32, scale)); };
    const Ints drop =
        hn::Min(hn::Sub(exponent(scales_[v]), exponent(expanded_.scales[block][v])), hn::Set(kI32, kMaxDrop));
    return hn::BitCast(kU16, hn::Or(hn::ShiftLeft<7>(drop), hn::ShiftLeft<23>(drop)));
  }

  // Zero stays zero. Only FP8 gives it a sign.
  static HWY_INLINE Ints lowered(Words pairs, Words drop) {
    if constexpr (kElement == Element::kInt4) return hn::BitCast(kI32, pairs);
    if constexpr (bit_width(kElement) < 8) return hn::BitCast(kI32, hn::SaturatedSub(pairs, drop));
    const __mmask32 not_zero = _mm512_test_epi16_mask(pairs.raw, hn::Set(kU16, 0x7FFF).raw);
    return Ints{_mm512_maskz_sub_epi16(not_zero, pairs.raw, drop.raw)};
  }

  AmxTiles::Expanded expanded_;
  Floats scales_[kPanelVectors];
  const uint8_t* stored_;
  bool is_mx_ = false;
};

template <Element kElement>
struct AmxMicroKernel {
  using Chunk = AmxTiles::Chunk;
  static constexpr int kUnitBytes = AmxTiles::kUnitBytes;
  static constexpr int kChunkInputs = AmxTiles::kChunkInputs;
  static constexpr int kDirectRows = amx::kTileRows;
  static constexpr int kTileRows = amx::kTileRows;
  static constexpr int kLeastAmxRows = 1;
  static constexpr int kBlockBytes = amx::kTileBytes;

  static void store_row(const std::optional<ActivationRounding>& rounding, float* values, int count, Chunk* chunks,
                        int stride) {
    const bool folds = rounding && rounding->group % kChunkInputs != 0;
    AmxTiles::for_each_block(rounding, values, count, chunks, stride, [&](int first, float scale, auto block) HWY_ATTR {
      store_pairs<kElement>(values + first, folds ? scale : 1, block.codes);
      block.scale = folds ? 1 : scale;
    });
  }

  // The first rows' blocks are multiplied as they are expanded. The sums of each 16 rows are scaled behind the next.
  static HWY_NOINLINE HWY_FLATTEN void multiply_on_amx(PanelCursor& start, int inputs, const Chunk* chunks,
                                                       Ahead next_inputs, int rows, float* sums) {
    static_assert(sizeof(Chunk) == amx::chunk_bytes(kBlockBytes));
    const int blocks = inputs / kBlockInputs;
    PanelCursor cursor = start;
    const int chunk_bytes = cursor.bytes_of(kChunkInputs);
    constexpr bool kIsStored = kElement == Element::kBF16;
    // A decode step uses such weights as soon as they come.
    const bool near = kIsStored && rows <= kTileRows;
    Prefetches ahead({cursor.codes(), near ? 2 * kStreamLead : chunk_bytes, chunk_bytes}, next_inputs,
                     blocks * (ceil_div(rows, kTileRows) * 2 + (kIsStored ? 0 : kPanelVectors)), near);
    ChunkWeights<kElement> weights(cursor, blocks);
    alignas(kVectorBytes) float made[kTileRows * kPanelRows];
    weights.expand(cursor, 0, ahead);
    for (int row = 0; row < rows; row += kTileRows) {
      const bool is_last = row + kTileRows >= rows;
      amx::clear_sums();
      for (int block = 0; block < blocks; ++block) {
        if (row == 0 && block + 1 < blocks) weights.expand(cursor, block + 1, ahead);
        ahead.turn();
        amx::add_block(block, chunks[row].codes[block], weights.of(block));
        ahead.turn();
      }
      if (row > 0) weights.add_scaled(made, chunks + row - kTileRows, kTileRows, sums + (row - kTileRows) * kPanelRows);
      amx::store_sums(made);
      if (is_last) weights.add_scaled(made, chunks + row, rows - row, sums + row * kPanelRows);
    }
    start = cursor;
  }
};

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<Linear> load_amx_linear(const Context& context, [[maybe_unused]] const GroupedLinear& grouped) {
#if HWY_TARGETS & HWY_AVX3
  using enum Element;
  if (context.simd.has_amx) {
    return N_AVX3::load_by_element<N_AVX3::AmxMicroKernel, kBF16, kE4M3, kE5M2, kE3M2, kE2M3, kE2M1, kInt4>(context,
                                                                                                            grouped);
  }
#endif
  fail("cpu_amx does not run on {}", context.simd.name);
}

}  // namespace nybble::cpu
#endif
