// Reading the panels that packing.h describes.

#if defined(NYBBLE_CPU_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_PANELS_INL_H
#undef NYBBLE_CPU_PANELS_INL_H
#else
#define NYBBLE_CPU_PANELS_INL_H
#endif

#include "backends/cpu/packing.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

constexpr int kPanelRows = kPanelVectors * kLanes;

// A place in a panel.
class PanelCursor {
 public:
  PanelCursor() = default;
  PanelCursor(const PanelLayout& layout, const uint8_t* panel)
      : layout_(&layout), header_(panel), codes_(panel + layout.header_bytes), left_(layout.group) {}

  const uint8_t* codes() const { return codes_; }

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
      } else {
        scales[v] = hn::BitCast(kF32, hn::LoadU(kU8, header_ + 4 * row));
      }
    }
  }

  HWY_INLINE Ints zero_points(Element element, int vector) const {
    if (!layout_->format.zero_points) return hn::Set(kI32, middle_code(element));
    return hn::PromoteTo(kI32, load_narrow<uint8_t>(header_ + layout_->zeros_at + vector * kLanes));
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

// Twice the value of each E2M1 code, which is a whole number, plus kOffset.
template <int kOffset>
HWY_INLINE Bytes doubled_e2m1(Bytes codes) {
  alignas(16) static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  const Bytes table = hn::BitCast(kU8, hn::LoadDup128(hn::Repartition<int8_t, FloatTag>(), kDoubled));
  return hn::TableLookupBytes(hn::Add(table, hn::Set(kU8, kOffset)), codes);
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
