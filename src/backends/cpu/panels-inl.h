// Loads and decodes the scales, zero points and codes of the panels that packing.h describes, for the CPU's GEMM
// kernels.

#if defined(NYBBLE_CPU_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_PANELS_INL_H
#undef NYBBLE_CPU_PANELS_INL_H
#else
#define NYBBLE_CPU_PANELS_INL_H
#endif

#include <array>
#include <cstring>

#include "backends/cpu/code_tables.h"
#include "backends/cpu/packing.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

constexpr int kPanelRows = kPanelVectors * kLanes;
constexpr int kUnitStride = kPanelVectors * kVectorBytes;  // between a row's units of 4 bytes

constexpr hn::Rebind<int16_t, FloatTag> kHalves;

// Small floats move into the fields of an fp16, whose conversion handles subnormals at full speed. This takes the code
// in byte kByte of each int16, and gives its value over kHalfStep.
template <Element kElement, int kByte, typename T>
HWY_INLINE T as_halves(T codes) {
  constexpr Minifloat kFormat = minifloat(kElement);
  constexpr int kGap = 6 + kFormat.mantissa_bits - kFormat.bits;  // exponent bits that fp16 has and this format lacks
  constexpr int kFields = -0x8000 | ((1 << (kFormat.bits - 1)) - 1) << (10 - kFormat.mantissa_bits);
  return hn::And(hn::ShiftRight<kGap>(hn::ShiftLeft<16 - kFormat.bits - 8 * kByte>(codes)),
                 hn::Set(hn::DFromV<T>(), kFields));
}
HWY_INLINE Floats widen_halves(hn::Vec<decltype(kHalves)> halves) {
  return hn::PromoteTo(kF32, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), halves));
}
template <Element kElement>
constexpr float kHalfStep = 1 << (15 - minifloat(kElement).bias);

// A place in a panel.
class PanelCursor {
 public:
  PanelCursor() = default;
  PanelCursor(const PanelLayout& layout, const uint8_t* panel)
      : layout_(&layout), header_(panel), codes_(panel + layout.header_bytes), left_(layout.group) {}

  const uint8_t* codes() const { return codes_; }
  bool is_mx() const { return layout_->format.is_mx(); }

  // Moves on by a number of inputs that divides the group.
  HWY_INLINE void advance(int inputs) {
    codes_ += inputs * layout_->input_bytes;
    left_ -= inputs;
    if (left_ > 0) return;
    header_ = codes_;
    codes_ += layout_->header_bytes;
    left_ = layout_->group;
  }

  // The scales of the rows of kVectors vectors, from vector `first`.
  template <int kVectors>
  HWY_INLINE void load_scales(int first, Floats (&scales)[kVectors]) const {
    const Element type = layout_->format.scale;
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int row = (first + v) * kLanes;
      if (type == Element::kE8M0) {
        // Byte 0 is subnormal. Byte 255 reads as infinity rather than NaN, which fails a request just the same.
        const Ints bits = hn::ShiftLeft<23>(hn::PromoteTo(kI32, load_narrow<uint8_t>(header_ + row)));
        scales[v] = hn::BitCast(kF32, hn::Max(bits, hn::Set(kI32, 0x400000)));
      } else if (type == Element::kBF16) {
        scales[v] = low_bf16(hn::PromoteTo(kI32, load_narrow<uint16_t>(header_ + 2 * row)));
      } else if (type == Element::kF16) {
        scales[v] = hn::PromoteTo(kF32, load_narrow<hwy::float16_t>(header_ + 2 * row));
      } else if (type == Element::kE4M3) {
        const auto halves = as_halves<Element::kE4M3, 0>(hn::PromoteTo(kHalves, load_narrow<uint8_t>(header_ + row)));
        scales[v] = hn::Mul(widen_halves(halves), hn::Set(kF32, kHalfStep<Element::kE4M3>));
      } else if (layout_->scale_rows > 1) {
        float shared = 0;
        std::memcpy(&shared, header_ + 4 * (first + v), sizeof shared);
        scales[v] = hn::Set(kF32, shared);
      } else {
        scales[v] = hn::BitCast(kF32, hn::LoadU(kU8, header_ + 4 * row));
      }
    }
  }

  HWY_INLINE Ints zero_points(Element element, int vector) const {
    if (!layout_->format.zero_points) return hn::Set(kI32, middle_code(element));
    const int bit = vector * bit_width(element);
    const Ints bytes = hn::PromoteTo(kI32, load_narrow<uint8_t>(header_ + layout_->zeros_at + bit / 8 * kLanes));
    if (element == Element::kInt8) return bytes;
    return bit % 8 == 0 ? hn::And(bytes, hn::Set(kI32, 15)) : hn::ShiftRight<4>(bytes);
  }

 private:
  const PanelLayout* layout_ = nullptr;
  const uint8_t* header_ = nullptr;
  const uint8_t* codes_ = nullptr;
  int left_ = 0;
};

// The low or the high nibble of each byte.
HWY_INLINE Bytes nibbles(const uint8_t* units, bool high) {
  const auto bytes = hn::BitCast(kU16, hn::LoadU(kU8, units));
  return hn::And(hn::BitCast(kU8, high ? hn::ShiftRight<4>(bytes) : bytes), hn::Set(kU8, 0x0F));
}

// The fourth 6-bit codes of three units, from the top two bits of their bytes. `T` has lanes of 16 bits.
template <typename T>
HWY_INLINE T fourth_sixes(T first, T second, T third) {
  const T tops = hn::Set(hn::DFromV<T>(), static_cast<hn::TFromV<T>>(0xC0C0));
  return hn::Or(hn::Or(hn::ShiftRight<6>(hn::And(first, tops)), hn::ShiftRight<4>(hn::And(second, tops))),
                hn::ShiftRight<2>(hn::And(third, tops)));
}

// Four consecutive 6-bit codes a lane, each in the low bits of its byte.
HWY_INLINE Bytes four_sixes(const uint8_t* units, int quad) {
  const auto unit = [&](int i) HWY_ATTR {
    return hn::BitCast(kU16, hn::LoadU(kU8, units + (quad / 4 * 3 + i) * kUnitStride));
  };
  return hn::BitCast(kU8, quad % 4 < 3 ? unit(quad % 4) : fourth_sixes(unit(0), unit(1), unit(2)));
}

#if HWY_TARGET == HWY_AVX3
// The even or the odd bytes, each in the low bits of a word.
HWY_INLINE Words half_of(Bytes codes, bool odd) {
  return odd ? hn::ShiftRight<8>(hn::BitCast(kU16, codes)) : hn::BitCast(kU16, codes);
}

// Both ignore the bits of an index that lie above the table.
HWY_INLINE Ints look_up(const std::array<uint16_t, 32>& table, Words indices) {
  return Ints{_mm512_permutexvar_epi16(indices.raw, hn::LoadU(kU16, table.data()).raw)};
}
HWY_INLINE Ints look_up(const std::array<uint16_t, 64>& table, Words indices) {
  return Ints{
      _mm512_permutex2var_epi16(hn::LoadU(kU16, table.data()).raw, indices.raw, hn::LoadU(kU16, &table[32]).raw)};
}
#endif

// What takes the INT4 codes of a vector of rows to their value plus kInt4Offset, in each byte.
HWY_INLINE Bytes int4_shift(const PanelCursor& cursor, int vector) {
  const Ints shift = hn::Sub(hn::Set(kI32, kInt4Offset), cursor.zero_points(Element::kInt4, vector));
  return hn::BitCast(kU8, hn::Mul(shift, hn::Set(kI32, 0x01010101)));
}

HWY_INLINE Bytes byte_table(const int8_t (&entries)[16]) {
  return hn::BitCast(kU8, hn::LoadDup128(hn::Repartition<int8_t, FloatTag>(), entries));
}

// Twice the value of each E2M1 code, which is a whole number, plus kOffset.
template <int kOffset>
HWY_INLINE Bytes doubled_e2m1(Bytes codes) {
  alignas(16) static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return hn::TableLookupBytes(hn::Add(byte_table(kDoubled), hn::Set(kU8, kOffset)), codes);
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
