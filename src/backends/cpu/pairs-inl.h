// Weights and activations as pairs of bf16, for cpu_bf16 and cpu_amx. Only AVX-512 has it. The target's flags name
// neither BF16 nor VBMI, so their instructions are written out.
//
// Every narrow element is a bf16 value, which a table gives for its code, so the products are exact. A unit's codes
// become pairs in the order (0, 2), (1, 3), and the activations are stored to match.

#if defined(NYBBLE_CPU_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_PAIRS_INL_H
#undef NYBBLE_CPU_PAIRS_INL_H
#else
#define NYBBLE_CPU_PAIRS_INL_H
#endif

#include <array>

#include "backends/cpu/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

// To nearest even, with `low` in the first half.
HWY_INLINE Bytes to_bf16(Floats low, Floats high) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(low.raw), "v"(high.raw));
  return Bytes{halves};
}

HWY_INLINE Bytes look_up_bytes(const std::array<uint8_t, 128>& table, Bytes indices) {
  auto raw = indices.raw;
  asm("vpermi2b %2, %1, %0"
      : "+v"(raw)
      : "v"(hn::LoadU(kU8, table.data()).raw), "v"(hn::LoadU(kU8, &table[kVectorBytes]).raw));
  return Bytes{raw};
}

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
      const Words low = hn::BitCast(kU16, look_up_bytes(kBf16Table<kElement, uint8_t, 128>, codes));
      const Words high = hn::BitCast(
          kU16, hn::OrAnd(look_up_bytes(kBf16Table<kElement, uint8_t, 128, 8>, codes), codes, hn::Set(kU8, 0x80)));
      const Words upper = hn::Set(kU16, 0xFF00);
      return hn::BitCast(kI32, step % 2 == 0 ? hn::IfVecThenElse(upper, hn::ShiftLeft<8>(high), low)
                                             : hn::IfVecThenElse(upper, high, hn::ShiftRight<8>(low)));
    } else if constexpr (bit_width(kElement) == 6) {
      return look_up(kBf16Table<kElement, uint16_t, 64>, half_of(four_sixes(units_, step / 2), step % 2));
    } else if constexpr (kElement == Element::kInt4) {
      const Bytes codes = hn::Add(nibbles(units_ + step / 4 * kUnitStride, step / 2 % 2), shift_);
      return look_up(kBf16Table<kElement, uint16_t, 32>, half_of(codes, step % 2));
    } else {
      const Words codes = hn::BitCast(kU16, hn::LoadU(kU8, units_ + step / 4 * kUnitStride));
      return look_up(kBf16Table<kElement, uint16_t, 32>, hn::ShiftRightSame(codes, step % 2 * 8 + step / 2 % 2 * 4));
    }
  }

 private:
  const uint8_t* units_;
  Bytes shift_;
};

// A block of activations, for weights of this element.
template <Element kElement>
HWY_INLINE void store_pairs(Floats first, Floats second, uint16_t* pairs) {
  alignas(16) static constexpr uint8_t kOrder[16] = {0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15};
  Bytes halves = to_bf16(first, second);
  if (kElement != Element::kBF16) halves = hn::TableLookupBytes(halves, hn::LoadDup128(kU8, kOrder));
  hn::StoreU(hn::BitCast(kU16, halves), kU16, pairs);
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
