// cpu_bf16: dot products of bf16 pairs, on AVX-512 BF16.
//
// Every narrow element is a bf16 value, which a table gives for its code, so the products are exact. A unit's codes
// become pairs in the order (0, 2), (1, 3), and the activations are stored to match.

#include <array>
#include <bit>

#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"
#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/bf16_linear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET == HWY_AVX3
#include "backends/cpu/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// The target's flags name neither BF16 nor VBMI, so their instructions are written out.
struct PairDot {
  using Code = uint16_t;
  using Sum = Floats;
  static constexpr int kSumRegisters = 1;

  static HWY_INLINE Sum start(int32_t /*correction*/) { return hn::Zero(kF32); }
  static HWY_INLINE void add(Sum& sum, Ints weights, Ints inputs) {
    auto raw = sum.raw;
    asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(weights.raw), "v"(inputs.raw));
    sum.raw = raw;
  }
  static HWY_INLINE Floats finish(Sum sum) { return sum; }
};

// To nearest even, with `low` in the first half.
HWY_INLINE Bytes to_bf16(Floats low, Floats high) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(low.raw), "v"(high.raw));
  return Bytes{halves};
}

HWY_INLINE Bytes look_up(const std::array<uint8_t, 128>& table, Bytes indices) {
  auto raw = indices.raw;
  asm("vpermi2b %2, %1, %0"
      : "+v"(raw)
      : "v"(hn::LoadU(kU8, table.data()).raw), "v"(hn::LoadU(kU8, &table[kVectorBytes]).raw));
  return Bytes{raw};
}

using Words = hn::Vec<decltype(kU16)>;

// Both ignore the bits of an index that lie above the table.
HWY_INLINE Ints look_up(const std::array<uint16_t, 32>& table, Words indices) {
  return Ints{_mm512_permutexvar_epi16(indices.raw, hn::LoadU(kU16, table.data()).raw)};
}
HWY_INLINE Ints look_up(const std::array<uint16_t, 64>& table, Words indices) {
  return Ints{
      _mm512_permutex2var_epi16(hn::LoadU(kU16, table.data()).raw, indices.raw, hn::LoadU(kU16, &table[32]).raw)};
}

// An INT4 code arrives with 15 less its zero point added. Codes of NaN read as numbers (see packing.cpp).
constexpr float value_of(Element element, int code) {
  if (element == Element::kInt4) return static_cast<float>(code - 15);
  const Minifloat format = minifloat(element);
  const int one = 1 << format.mantissa_bits;
  const int exponent = code % (1 << (format.bits - 1)) / one;
  const auto step = std::bit_cast<float>((127 + std::max(exponent, 1) - format.bias - format.mantissa_bits) << 23);
  const float magnitude = static_cast<float>(code % one + (exponent > 0 ? one : 0)) * step;
  return (code >> (format.bits - 1)) % 2 == 0 ? magnitude : -magnitude;
}

// For each code, the bits of its bf16 value from bit kShift up.
template <Element kElement, typename Entry, int kCodes, int kShift = 0>
constexpr std::array<Entry, kCodes> kTable = [] {
  std::array<Entry, kCodes> table{};
  for (int code = 0; code < kCodes; ++code)
    table[code] = static_cast<Entry>(std::bit_cast<uint32_t>(value_of(kElement, code)) >> (16 + kShift));
  return table;
}();

template <Element kElement>
class PairWeights {
 public:
  HWY_INLINE void start(const PanelCursor& cursor, int vector) {
    units_ = cursor.codes() + vector * kVectorBytes;
    if constexpr (kElement == Element::kInt4) shift_ = int4_shift(cursor, vector);
  }

  HWY_INLINE Ints load(int step) const {
    if constexpr (kElement == Element::kBF16) {
      return hn::BitCast(kI32, hn::LoadU(kU8, units_ + step * kUnitStride));
    } else if constexpr (bit_width(kElement) == 8) {
      const Bytes codes = hn::LoadU(kU8, units_ + step / 2 * kUnitStride);
      const Words low = hn::BitCast(kU16, look_up(kTable<kElement, uint8_t, 128>, codes));
      const Words high =
          hn::BitCast(kU16, hn::OrAnd(look_up(kTable<kElement, uint8_t, 128, 8>, codes), codes, hn::Set(kU8, 0x80)));
      const Words upper = hn::Set(kU16, 0xFF00);
      return hn::BitCast(kI32, step % 2 == 0 ? hn::IfVecThenElse(upper, hn::ShiftLeft<8>(high), low)
                                             : hn::IfVecThenElse(upper, high, hn::ShiftRight<8>(low)));
    } else if constexpr (bit_width(kElement) == 6) {
      return look_up(kTable<kElement, uint16_t, 64>, half_of(four_sixes(units_, step / 2), step % 2));
    } else if constexpr (kElement == Element::kInt4) {
      const Bytes codes = hn::Add(nibbles(units_ + step / 4 * kUnitStride, step / 2 % 2), shift_);
      return look_up(kTable<kElement, uint16_t, 32>, half_of(codes, step % 2));
    } else {
      const Words codes = hn::BitCast(kU16, hn::LoadU(kU8, units_ + step / 4 * kUnitStride));
      return look_up(kTable<kElement, uint16_t, 32>, hn::ShiftRightSame(codes, step % 2 * 8 + step / 2 % 2 * 4));
    }
  }

 private:
  static HWY_INLINE Words half_of(Bytes codes, bool odd) {
    return odd ? hn::ShiftRight<8>(hn::BitCast(kU16, codes)) : hn::BitCast(kU16, codes);
  }

  const uint8_t* units_;
  Bytes shift_;
};

template <Element kElement>
struct Bf16Product : BlockProduct<PairWeights<kElement>, PairDot, kBlockInputs, kElement != Element::kBF16> {
  using Tiles = typename Bf16Product::Tiles;

  static void store_row(const std::optional<ActivationRounding>& rounding, float* values, int count,
                        typename Tiles::Chunk* chunks, int stride) {
    Tiles::for_each_block(rounding, values, count, chunks, stride, [&](int first, float scale, auto& block) HWY_ATTR {
      alignas(16) static constexpr uint8_t kOrder[16] = {0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
      Bytes halves = to_bf16(hn::Load(kF32, values + first), hn::Load(kF32, values + first + kLanes));
      if (kElement != Element::kBF16) halves = hn::TableLookupBytes(halves, hn::LoadDup128(kU8, kOrder));
      hn::StoreU(hn::BitCast(kU16, halves), kU16, block.codes);
      block.scale = scale;
    });
  }
};

template <Element kElement, Element... kOthers>
std::unique_ptr<Linear> load_one_of(const Context& context, const LinearBank& bank) {
  const Element element = bank.problem().scheme.weights.element;
  if (element == kElement) return std::make_unique<PanelLinear<Bf16Product<kElement>>>(context, bank);
  if constexpr (sizeof...(kOthers) > 0) return load_one_of<kOthers...>(context, bank);
  fail("{} does not take {} weights", kBf16Kernel, to_string(element));
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<Linear> load_bf16_linear(const Context& context, [[maybe_unused]] const LinearBank& bank) {
#if HWY_TARGETS & HWY_AVX3
  using enum Element;
  if (context.simd.bf16_dot) return N_AVX3::load_one_of<kBF16, kE4M3, kE5M2, kE3M2, kE2M3, kE2M1, kInt4>(context, bank);
#endif
  fail("{} does not run on {}", kBf16Kernel, context.simd.name);
}

}  // namespace nybble::cpu
#endif
