// cpu_int8: integer dot products over blocks of 32 inputs, or of 16 where scales change that often.
//
// Each weight format decodes in registers to small integers, from the panels of packing.h. Activations become int8 with
// a scale for each block, or exact integers where the scheme rounds them. Reading the weights bounds a few rows, and
// the dot product instructions bound many.

#include "backends/cpu/code_tables.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"
#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/int8_linear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/blocks-inl.h"
#include "backends/cpu/integer_weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// The factor that takes a block of activations to int8. Of the eight that map its largest magnitude to 120 .. 127, this
// is the one that rounds it best: the error is 8 to 10% below that of always taking 127. Each has a lane for the even
// inputs and one for the odd.
HWY_INLINE float best_factor(const float* values) {
  constexpr int kCandidates = 8;
  constexpr hn::Repartition<double, FloatTag> kPairs;
  // The floor keeps the factor finite. A non-finite block gets NaN or 0, and so a non-finite scale.
  const float inverse = 1 / larger_magnitude(0x1p-100F, largest_magnitude(values, kBlockInputs));
  const Floats shifter = hn::Set(kF32, 0x1.8p23F);
  Ints least = hn::Set(kI32, 0x7FFFFFFF);
  for (int first = 0; first < 2 * kCandidates; first += kLanes) {
    const Ints candidates = hn::ShiftRight<1>(hn::Iota(kI32, first));
    const Floats tops = hn::ConvertTo(kF32, hn::Add(candidates, hn::Set(kI32, 120)));
    const Floats factors = hn::Mul(tops, hn::Set(kF32, inverse));
    Floats squares = hn::Zero(kF32);
    NYBBLE_UNROLL
    for (int i = 0; i < kBlockInputs; i += 2) {
      double pair = 0;
      std::memcpy(&pair, values + i, sizeof pair);
      const Floats x = hn::BitCast(kF32, hn::Set(kPairs, pair));
      const Floats error = hn::MulSub(x, factors, hn::Sub(hn::MulAdd(x, factors, shifter), shifter));
      squares = hn::MulAdd(error, error, squares);
    }
    // The last three bits of an error name its candidate.
    const Ints errors = hn::BitCast(kI32, hn::Div(hn::Add(squares, hn::Shuffle2301(squares)), hn::Mul(tops, tops)));
    least = hn::Min(least, hn::Or(hn::And(errors, hn::Set(kI32, -kCandidates)), candidates));
  }
  return static_cast<float>(120 + (hn::GetLane(hn::MinOfLanes(kI32, least)) & (kCandidates - 1))) * inverse;
}

template <typename Weights, typename Dot, int kInputs = kBlockInputs>
struct Int8MicroKernel : BlockMicroKernel<Weights, Dot, kInputs> {
  using Tiles = typename Int8MicroKernel::Tiles;
  using Block = typename Tiles::Block;
  using Code = typename Dot::Code;

  static HWY_INLINE int32_t correction(Ints sums) {
    if constexpr (Dot::kSplitCorrection) {
      sums = hn::IfThenElse(hn::TestBit(hn::Iota(kI32, 0), hn::Set(kI32, 2)), hn::ShiftLeft<16>(sums), sums);
    }
    const uint32_t total = static_cast<uint32_t>(hn::GetLane(hn::SumOfLanes(kI32, sums))) * -Weights::kOffset;
    // A negative low half has borrowed from the high half.
    return static_cast<int32_t>(Dot::kSplitCorrection ? total + ((total & 0x8000) << 1) : total);
  }

  static HWY_INLINE void store_block(const float* values, float factor, float scale, const Block& block) {
    constexpr hn::Rebind<Code, FloatTag> kCodes;
    Ints sums = hn::Zero(kI32);
    for (int i = 0; i < kInputs; i += kLanes) {
      Ints codes = hn::NearestInt(hn::Mul(hn::Load(kF32, values + i), hn::Set(kF32, factor)));
      if constexpr (sizeof(Code) == 2) {
        // The order in which ByteWeights widens a unit.
        alignas(16) static constexpr int32_t kOrder[4] = {0x03020100, 0x0B0A0908, 0x07060504, 0x0F0E0D0C};
        codes = hn::TableLookupBytes(codes, hn::LoadDup128(kI32, kOrder));
      }
      hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes, block.codes + i);
      sums = hn::Add(sums, codes);
    }
    block.scale = scale * Weights::kStep;
    block.correction = correction(sums);
  }

  static void store_row(const std::optional<ActivationRounding>& rounding, float* values, int count,
                        typename Tiles::Chunk* chunks, int stride) {
    // Several blocks' factors are sought together, since each search is a long chain.
    constexpr int kRun = 8 * kBlockInputs;
    std::array<float, kRun / kBlockInputs> factors{};
    factors.fill(rounding ? integer_factor(rounding->element) : 0);
    Tiles::for_each_block(rounding, values, count, chunks, stride, [&](int first, float scale, Block block) HWY_ATTR {
      for (int at = first; !rounding && first % kRun == 0 && at < std::min(count, first + kRun); at += kBlockInputs)
        factors[at % kRun / kBlockInputs] = best_factor(values + at);
      const float factor = factors[first % kRun / kBlockInputs];
      store_block(values + first, factor, scale / factor, block);
    });
  }
};

template <typename Weights, typename Dot, int kInputs = kBlockInputs>
std::unique_ptr<Linear> load_as(const Context& context, const GroupedLinear& grouped) {
  return std::make_unique<PanelLinear<Int8MicroKernel<Weights, Dot, kInputs>>>(context, grouped);
}

template <typename Weights, typename Dot>
std::unique_ptr<Linear> load_nibbles(const Context& context, const GroupedLinear& grouped) {
  const Scheme& scheme = grouped.problem().scheme;
  const bool whole_blocks = scheme.weights.group % kBlockInputs == 0 &&
                            (!scheme.activations || scheme.activations->group % kBlockInputs == 0);
  return whole_blocks ? load_as<Weights, Dot>(context, grouped) : load_as<Weights, Dot, kNvBlock>(context, grouped);
}

template <typename Dot4, typename Dot7, typename Dot8, typename Dot16>
std::unique_ptr<Linear> load_with(const Context& context, const GroupedLinear& grouped) {
  const WeightFormat& format = grouped.problem().scheme.weights;
  switch (format.element) {
    case Element::kE2M1:
      return load_nibbles<E2m1Weights, Dot4>(context, grouped);
    case Element::kInt4:
      return load_nibbles<Int4Weights, Dot4>(context, grouped);
    case Element::kInt8:
      if (format.zero_points) return load_as<ShiftedInt8Weights, Dot16>(context, grouped);
      return load_as<ByteWeights<Int8Bytes, typename Dot8::Code>, Dot8>(context, grouped);
    case Element::kE2M3:
      return load_as<ByteWeights<E2m3Bytes, typename Dot7::Code>, Dot7>(context, grouped);
    case Element::kE3M2:
      return load_as<E3m2Weights, Dot16>(context, grouped);
    default:
      fail("cpu_int8 does not take {} weights", to_string(format.element));
  }
}

std::unique_ptr<Linear> load(const Context& context, const GroupedLinear& grouped) {
#if HWY_TARGET != HWY_SSE4
  if (context.simd.byte_dot) return load_with<QuadDot, QuadDot, QuadDot, FusedWideDot>(context, grouped);
#endif
  return load_with<NarrowDot, PairDot, WideDot, WideDot>(context, grouped);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<Linear> load_int8_linear(const Context& context, const GroupedLinear& grouped) {
  decltype(&load_int8_linear) const kernel = NYBBLE_FOR_TARGET(context.simd.target, load);
  return kernel(context, grouped);
}

}  // namespace nybble::cpu
#endif
