// The weight formats whose values are small whole numbers, as the Weights of blocks-inl.h, for cpu_int8 and cpu_amx.
// Each loads a weight as its value / kStep + kOffset.

#if defined(NYBBLE_CPU_INTEGER_WEIGHTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_INTEGER_WEIGHTS_INL_H
#undef NYBBLE_CPU_INTEGER_WEIGHTS_INL_H
#else
#define NYBBLE_CPU_INTEGER_WEIGHTS_INL_H
#endif

#include "backends/cpu/dots-inl.h"
#include "backends/cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

class E2m1Weights {
 public:
  static constexpr int kOffset = 12;
  static constexpr float kStep = 0.5F;

  HWY_INLINE void start(const PanelCursor& cursor, int vector) { units_ = cursor.codes() + vector * kVectorBytes; }
  HWY_INLINE Ints load(int step) const {
    return hn::BitCast(kI32, doubled_e2m1<kOffset>(nibbles(units_ + step / 2 * kUnitStride, step % 2)));
  }

 private:
  const uint8_t* units_;
};

class Int4Weights {
 public:
  static constexpr int kOffset = kInt4Offset;
  static constexpr float kStep = 1;

  HWY_INLINE void start(const PanelCursor& cursor, int vector) {
    units_ = cursor.codes() + vector * kVectorBytes;
    shift_ = int4_shift(cursor, vector);
  }
  HWY_INLINE Ints load(int step) const {
    return hn::BitCast(kI32, hn::Add(nibbles(units_ + step / 2 * kUnitStride, step % 2), shift_));
  }

 private:
  const uint8_t* units_;
  Bytes shift_;
};

// Formats that decode to a whole byte give the bytes of four inputs at a time, with their offset.
struct Int8Bytes {
  static constexpr int kOffset = 128;
  static constexpr float kStep = 1;
  static HWY_INLINE Bytes load(const uint8_t* units, int quad) { return hn::LoadU(kU8, units + quad * kUnitStride); }
};

// Eight times an E2M3 value is a whole number, which for the first 16 codes is the code itself.
struct E2m3Bytes {
  static constexpr int kOffset = 64;
  static constexpr float kStep = 0.125F;
  static HWY_INLINE Bytes load(const uint8_t* units, int quad) {
    const Bytes codes = four_sixes(units, quad);
    alignas(16) static constexpr uint8_t kUpper[16] = {16, 18, 20, 22, 24, 26, 28, 30, 32, 36, 40, 44, 48, 52, 56, 60};
    const Bytes low = hn::And(codes, hn::Set(kU8, 31));
    const Bytes magnitude =
        hn::Max(low, hn::TableLookupBytesOr0(hn::LoadDup128(kU8, kUpper), hn::Sub(low, hn::Set(kU8, 16))));
    constexpr hn::RebindToSigned<decltype(kU8)> kI8;
    const auto signs = hn::BitCast(kI8, hn::ShiftLeft<2>(hn::BitCast(kU16, codes)));
    const Bytes offset = hn::Set(kU8, kOffset);
    return hn::BitCast(kU8, hn::IfNegativeThenElse(signs, hn::BitCast(kI8, hn::Sub(offset, magnitude)),
                                                   hn::BitCast(kI8, hn::Add(offset, magnitude))));
  }
};

template <typename Source, typename Code>
class ByteWeights {
 public:
  static constexpr bool kSigned = HWY_ARCH_ARM && sizeof(Code) == 1;
  static constexpr int kOffset = kSigned ? 0 : Source::kOffset;
  static constexpr float kStep = Source::kStep;

  HWY_INLINE void start(const PanelCursor& cursor, int vector) { units_ = cursor.codes() + vector * kVectorBytes; }
  HWY_INLINE Ints load(int step) const {
    const Bytes bytes = Source::load(units_, step / sizeof(Code));
    if constexpr (sizeof(Code) == 1) return hn::BitCast(kI32, hn::Sub(bytes, hn::Set(kU8, Source::kOffset - kOffset)));
    // A unit's first and third byte, then its second and fourth.
    const auto pairs = hn::BitCast(kU16, bytes);
    return hn::BitCast(kI32, step % 2 == 0 ? hn::And(pairs, hn::Set(kU16, 0xFF)) : hn::ShiftRight<8>(pairs));
  }

 private:
  const uint8_t* units_;
};

// Less its zero point, an int8 code needs 16 bits.
class ShiftedInt8Weights {
 public:
  static constexpr int kOffset = 0;
  static constexpr float kStep = 1;

  HWY_INLINE void start(const PanelCursor& cursor, int vector) {
    codes_.start(cursor, vector);
    const Ints zeros = cursor.zero_points(Element::kInt8, vector);
    zeros_ = hn::Or(zeros, hn::ShiftLeft<16>(zeros));
  }
  HWY_INLINE Ints load(int step) const {
    return hn::BitCast(kI32, hn::Sub(hn::BitCast(kI16, codes_.load(step)), hn::BitCast(kI16, zeros_)));
  }

 private:
  ByteWeights<Int8Bytes, int16_t> codes_;
  Ints zeros_;
};

// Sixteen times an E3M2 value is a whole number, which needs 16 bits.
class E3m2Weights {
 public:
  static constexpr int kOffset = 0;
  static constexpr float kStep = 0.0625F;

  HWY_INLINE void start(const PanelCursor& cursor, int vector) { units_ = cursor.codes() + vector * kVectorBytes; }
  HWY_INLINE Ints load(int step) const {
    const Bytes codes = four_sixes(units_, step / 2);
#if HWY_TARGET == HWY_AVX3
    return look_up(kE3m2Table, half_of(codes, step % 2));
#else
    // Tables have only 16 entries here. The sign and the exponent choose the leading bit and a power of two.
    alignas(16) static constexpr int8_t kLeading[16] = {0, 4, 4, 4, 4, 4, 4, 4, 0, 4, 4, 4, 4, 4, 4, 4};
    alignas(16) static constexpr int8_t kPowers[16] = {1, 1, 2, 4, 8, 16, 32, 64, -1, -1, -2, -4, -8, -16, -32, -64};
    const Bytes upper = hn::And(hn::BitCast(kU8, hn::ShiftRight<2>(hn::BitCast(kU16, codes))), hn::Set(kU8, 15));
    const Bytes significands = hn::OrAnd(hn::TableLookupBytes(byte_table(kLeading), upper), codes, hn::Set(kU8, 3));
    return byte_products(significands, hn::TableLookupBytes(byte_table(kPowers), upper), step % 2);
#endif
  }

 private:
  const uint8_t* units_;
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
