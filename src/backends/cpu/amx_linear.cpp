// cpu_amx: products of bf16, on Intel's AMX for many rows and on the vectors for a few, with the same bits.
//
// A chunk of 128 or 256 inputs is summed a block at a time, and only then scaled. amx_gemm-inl.h does that on the
// tiles. The vectors read the packed weights faster, and here they work out the very number that a tile would add for
// each block:
//   - in general by the same two chains of fp32;
//   - for weights that are small whole numbers, by integer dot products. Their activations keep to a grid on which the
//     chains are exact.
//
// The weights lie in the panels of packing.h, and reading them bounds these few rows.

#include <variant>

#include "backends/cpu/code_tables.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"
#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/amx_linear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET == HWY_AVX3
#include "backends/cpu/amx_gemm-inl.h"
#include "backends/cpu/integer_weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// While it lives, the thread's vectors take subnormals as zero, as the tiles do.
class FlushedSubnormals {
 public:
  FlushedSubnormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushedSubnormals(const FlushedSubnormals&) = delete;
  FlushedSubnormals& operator=(const FlushedSubnormals&) = delete;
  ~FlushedSubnormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
};

// On a grid, a block's unit lies so many powers of two below the binade of its largest activation.
constexpr int kGridBits = 12;

// To the nearest bf16 that is a multiple of `unit`, a power of two.
HWY_INLINE Floats round_to_grid(Floats values, Floats unit) {
  const Floats binade = hn::Max(binade_of(values), hn::Mul(unit, hn::Set(kF32, 0x1p7F)));
  const Floats shift = hn::Set(kF32, 0x1.8p16F);
  return hn::NegMulAdd(binade, shift, hn::MulAdd(binade, shift, values));
}

// The weights of one of a block's kSteps. With them it asks for a share of that vector's codes further on. Both are
// held in their place, since a burst for the whole block would leave memory idle during the arithmetic.
template <Element kElement, int kSteps>
HWY_INLINE Ints load_step(const auto& weights, const PanelCursor& cursor, int vector, int step) {
  constexpr int kUnits = bit_width(kElement);
  const int unit = step * kUnits / kSteps;
  if ((step + 1) * kUnits / kSteps > unit)
    asm volatile(
        "prefetcht0 %a0"
        :
        : "p"(reinterpret_cast<uintptr_t>(cursor.codes()) + kStreamLead + unit * kUnitStride + vector * kVectorBytes));
  return pinned(weights.load(step));
}

// A Way gives what a tile adds for one block, as terms[row][vector].

// The way of the tiles themselves.
template <Element kWeights>
struct Chains {
  static constexpr Element kElement = kWeights;
  using Chunk = AmxChunk<kChunkBlocks<kElement>>;
  static constexpr int kDirectRows = kElement == Element::kBF16 ? 4 : 2;
  static constexpr bool kHasGrid = false;

  static HWY_INLINE void store(Floats first, Floats second, float /*unit*/, Chunk& chunk, int block) {
    store_pairs<kElement>(first, second, chunk.codes[block]);
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void multiply(const PanelCursor& cursor, int first, const Chunk* chunks, int block,
                                  Floats (&terms)[kRows][kVectors]) {
    PairWeights<kElement> weights[kVectors];
    Floats chains[kRows][kVectors][2] = {};
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v].start(cursor, first + v);
    NYBBLE_UNROLL
    for (int step = 0; step < kBlockPairs; ++step) {
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Ints w = load_step<kElement, kBlockPairs>(weights[v], cursor, first + v, step);
        NYBBLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Ints x = broadcast_unit(chunks[r].codes[block], step);
          chains[r][v][0] = hn::MulAdd(low_bf16(w), low_bf16(x), chains[r][v][0]);
          chains[r][v][1] = hn::MulAdd(high_bf16(w), high_bf16(x), chains[r][v][1]);
        }
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      terms[i / kVectors][i % kVectors] =
          hn::Add(chains[i / kVectors][i % kVectors][0], chains[i / kVectors][i % kVectors][1]);
  }
};

// A block's activations are at most 2^13 units, and its weights 60 steps, so their sums stay under 2^24. For a few rows
// a block holds the low bytes of its counts of units, and then the high bytes, both signed.
template <Element kWeights, typename Weights>
struct WholeNumbers {
  static constexpr Element kElement = kWeights;
  using Chunk = AmxChunk<kChunkBlocks<kElement>>;
  static constexpr int kDirectRows = 4;
  static constexpr bool kHasGrid = true;

  static HWY_INLINE void store(Floats first, Floats second, float unit, Chunk& chunk, int block) {
    constexpr hn::Rebind<int8_t, FloatTag> kSignedBytes;
    auto* bytes = reinterpret_cast<int8_t*>(chunk.codes[block]);
    Ints total = hn::Zero(kI32);
    for (const Floats values : {first, second}) {
      const Ints counts = hn::NearestInt(hn::Mul(values, hn::Set(kF32, 1 / unit)));
      const Ints low = hn::ShiftRight<24>(hn::ShiftLeft<24>(counts));
      hn::StoreU(hn::DemoteTo(kSignedBytes, low), kSignedBytes, bytes);
      hn::StoreU(hn::DemoteTo(kSignedBytes, hn::ShiftRight<8>(hn::Sub(counts, low))), kSignedBytes,
                 bytes + kBlockInputs);
      total = hn::Add(total, counts);
      bytes += kLanes;
    }
    chunk.units[block] = encode_bf16(unit * Weights::kStep);
    chunk.corrections[block] = static_cast<uint32_t>(hn::GetLane(hn::SumOfLanes(kI32, total))) * -Weights::kOffset;
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void multiply(const PanelCursor& cursor, int first, const Chunk* chunks, int block,
                                  Floats (&terms)[kRows][kVectors]) {
    constexpr int kSteps = kBlockInputs / 4;
    Weights weights[kVectors];
    Ints sums[kRows][kVectors][2];
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v].start(cursor, first + v);
      NYBBLE_UNROLL
      for (int r = 0; r < kRows; ++r)
        sums[r][v][0] = QuadDot::start(chunks[r].corrections[block]), sums[r][v][1] = hn::Zero(kI32);
    }
    NYBBLE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Ints w = load_step<kElement, kSteps>(weights[v], cursor, first + v, step);
        NYBBLE_UNROLL
        for (int i = 0; i < 2 * kRows; ++i)
          QuadDot::add(sums[i / 2][v][i % 2], w, broadcast_unit(chunks[i / 2].codes[block], i % 2 * kSteps + step));
      }
    }
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Ints whole = hn::Add(sums[r][v][0], hn::ShiftLeft<8>(sums[r][v][1]));
        terms[r][v] = hn::Mul(hn::ConvertTo(kF32, whole), hn::Set(kF32, decode_bf16(chunks[r].units[block])));
      }
    }
  }
};

template <typename Way>
struct AmxMicroKernel {
  static constexpr Element kElement = Way::kElement;
  static constexpr bool kIsScaled = kElement != Element::kBF16;
  using Chunk = typename Way::Chunk;
  // Only weights of bf16 can be small enough for that to show.
  using Mode = std::conditional_t<kIsScaled, std::monostate, FlushedSubnormals>;
  static constexpr int kUnitBytes = 4;
  static constexpr int kChunkInputs = amx_chunk_inputs(kElement);
  static constexpr int kStepInputs = kBlockInputs;
  static constexpr int kDirectRows = Way::kDirectRows;
  static constexpr int kTileRows = amx::kTileRows;
  static constexpr int kLeastAmxRows = kDirectRows + 1;

  // A chunk's drops are known only after its last block.
  template <int kRows>
  struct Terms {
    Floats of_block[kChunkBlocks<kElement>][kRows][kPanelVectors];
    ChunkScales<kChunkBlocks<kElement>> scales;
    int blocks;  // with terms of their own
  };

  static void store_row(const std::optional<ActivationRounding>& rounding, float* values, int count, Chunk* chunks,
                        int rows) {
    const int group = !rounding || rounding->group == 0 ? count : rounding->group;
    // The scales of shorter groups are powers of two.
    const bool folds = group < count && group % kChunkInputs != 0;
    for (int first = 0; folds && first < count; first += group) {
      const int length = std::min(group, count - first);
      const Floats step = hn::Set(kF32, quantize_group(*rounding, values + first, length));
      for (int i = first; i < first + length; i += kLanes)
        hn::Store(hn::Mul(hn::Load(kF32, values + i), step), kF32, values + i);
    }
    float scale = 1;
    for (int first = 0; first < count; first += kChunkInputs, chunks += rows) {
      if (rounding && !folds && first % group == 0)
        scale = quantize_group(*rounding, values + first, std::min(group, count - first));
      store_chunk(values + first, std::min(kChunkInputs, count - first) / kBlockInputs, scale, rows, *chunks);
    }
  }

  template <int kRows>
  static HWY_INLINE void multiply_packed(const PanelCursor& cursor, const Chunk* chunks, unsigned input,
                                         Terms<kRows>* terms) {
    constexpr int kVectors = kRows == 1 ? kPanelVectors : 2;
    const int block = input / kBlockInputs;
    const bool is_apart = block == 0 || (kIsScaled && cursor.is_mx());
    if (is_apart) terms->blocks = block + 1;
    if (is_apart && kIsScaled) terms->scales.add(cursor, block);
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      Floats made[kRows][kVectors];
      Way::multiply(cursor, first, hidden(chunks), block, made);
      NYBBLE_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        Floats& term = terms->of_block[is_apart ? block : 0][i / kVectors][first + i % kVectors];
        term = hn::Add(is_apart ? hn::Zero(kF32) : term, made[i / kVectors][i % kVectors]);
      }
    }
  }

  template <int kRows>
  static HWY_INLINE void add_terms(const Terms<kRows>& terms, const Chunk* chunks, float* sums) {
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats totals[kRows] = {};
      for (int block = 0; block < terms.blocks; ++block) {
        const Ints drop = terms.blocks > 1 ? terms.scales.drop(block, v) : hn::Zero(kI32);
        const Floats lower = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::Sub(hn::Set(kI32, 127), drop)));
        NYBBLE_UNROLL
        for (int r = 0; r < kRows; ++r) totals[r] = hn::MulAdd(terms.of_block[block][r][v], lower, totals[r]);
      }
      const Floats scales = kIsScaled ? terms.scales.largest[v] : hn::Set(kF32, 1);
      NYBBLE_UNROLL
      for (int r = 0; r < kRows; ++r)
        add_scaled(totals[r], scales, chunks[r].scale, sums + r * kPanelRows + v * kLanes);
    }
  }

  static void multiply_on_tiles(const TileTask<Chunk>& task) {
    [[maybe_unused]] const Mode mode;
    task.rows <= kTileRows ? multiply_task<kElement, kIsScaled>(task) : multiply_task<kElement, false>(task);
  }

 private:
  // Against narrow weights the largest value is brought to between 1 and 2.
  static HWY_INLINE void store_chunk(const float* values, int blocks, float scale, int rows, Chunk& chunk) {
    const auto half = [&](int block, int i)
                          HWY_ATTR { return hn::Load(kF32, values + block * kBlockInputs + i * kLanes); };
    chunk.scale = scale;
    if constexpr (!kIsScaled) {
      for (int block = 0; block < blocks; ++block)
        store_pairs<kElement>(half(block, 0), half(block, 1), chunk.codes[block]);
      return;
    }
    Floats binades[kChunkBlocks<kElement>];
    Floats largest = hn::Set(kF32, 0x1p-126F);
    for (int block = 0; block < blocks; ++block) {
      binades[block] = hn::Max(binade_of(half(block, 0)), binade_of(half(block, 1)));
      largest = hn::Max(largest, binades[block]);
    }
    const float binade = max_of(largest);
    chunk.scale *= std::isfinite(binade) ? binade : NAN;
    const Floats inverse = hn::Set(kF32, 1 / binade);
    const Floats least = hn::Set(kF32, std::max(0x1p-126F, binade * power_of_two(kGridBits - kMaxInputDrop)));
    for (int block = 0; block < blocks; ++block) {
      const Floats unit = !Way::kHasGrid
                              ? hn::Set(kF32, power_of_two(-kMaxInputDrop))
                              : hn::Mul(hn::Mul(hn::Max(hn::MaxOfLanes(kF32, binades[block]), least), inverse),
                                        hn::Set(kF32, power_of_two(-kGridBits)));
      const Floats first = round_to_grid(hn::Mul(half(block, 0), inverse), unit);
      const Floats second = round_to_grid(hn::Mul(half(block, 1), inverse), unit);
      if (rows <= kDirectRows) {
        Way::store(first, second, hn::GetLane(unit), chunk, block);
      } else {
        store_pairs<kElement>(first, second, chunk.codes[block]);
      }
    }
  }
};

template <Element kElement>
using InChains = AmxMicroKernel<Chains<kElement>>;

template <Element kElement>
using IntegerWeights =
    std::conditional_t<kElement == Element::kInt4, Int4Weights,
                       std::conditional_t<kElement == Element::kE2M1, E2m1Weights, ByteWeights<E2m3Bytes, int8_t>>>;
template <Element kElement>
using InWholeNumbers = AmxMicroKernel<WholeNumbers<kElement, IntegerWeights<kElement>>>;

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
    if (sums_whole_numbers_on_amx(grouped.problem().scheme))
      return N_AVX3::load_by_element<N_AVX3::InWholeNumbers, kE2M3, kE2M1, kInt4>(context, grouped);
    return N_AVX3::load_by_element<N_AVX3::InChains, kBF16, kE4M3, kE5M2, kE3M2, kE2M3, kE2M1, kInt4>(context, grouped);
  }
#endif
  fail("cpu_amx does not run on {}", context.simd.name);
}

}  // namespace nybble::cpu
#endif
