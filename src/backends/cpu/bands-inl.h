// The register-tiled product that attention.cpp uses for both scores and outputs, and the block index for its scores.
// It runs over bands of the KV cache that are two vectors wide.

#if defined(NYBBLE_CPU_BANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_BANDS_INL_H
#undef NYBBLE_CPU_BANDS_INL_H
#else
#define NYBBLE_CPU_BANDS_INL_H
#endif

#include "backends/cpu/vectors-inl.h"
#include "ops/attention.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

constexpr int kBand = 2 * kLanes;
constexpr int kRegisterQueries = kRegisters == 16 ? 6 : 8;

// Where value i of a band is stored.
template <typename Stored>
constexpr int place_in_band(int i) {
  return sizeof(Stored) == sizeof(uint16_t) ? i % kLanes * 2 + i / kLanes : i;
}

// What the results of get() must be multiplied by.
template <typename Stored>
constexpr float kStoredStep = sizeof(Stored) == 1 ? 256 : 1;

HWY_INLINE void put(float* band, int i, float value) { band[i] = value; }
HWY_INLINE void put(uint16_t* band, int i, float value) { band[place_in_band<uint16_t>(i)] = encode_bf16(value); }

HWY_INLINE void get(const float* band, Floats& low, Floats& high) {
  low = hn::Load(kF32, band);
  high = hn::Load(kF32, band + kLanes);
}
HWY_INLINE void get(const uint16_t* band, Floats& low, Floats& high) {
  const Ints pairs = hn::BitCast(kI32, hn::Load(kU16, band));
  low = low_bf16(pairs);
  high = high_bf16(pairs);
}
// E4M3 goes through fp16, whose exponent has one bit more. Only the code of NaN carries into that bit.
HWY_INLINE void get(const uint8_t* band, Floats& low, Floats& high) {
  const auto codes = hn::LoadU(hn::Rebind<int8_t, decltype(kI16)>(), reinterpret_cast<const int8_t*>(band));
  const auto fields = hn::And(hn::BitCast(kU16, hn::ShiftLeft<7>(hn::PromoteTo(kI16, codes))), hn::Set(kU16, 0xBF80));
  const auto halves = hn::OrAnd(fields, hn::Add(fields, hn::Set(kU16, 0x80)), hn::Set(kU16, 0x4000));
  const auto widen = [](auto bits) HWY_ATTR {
    const Floats values = hn::PromoteTo(kF32, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), bits));
    // Without F16C, Highway makes a large number of NaN.
    if (HWY_TARGET != HWY_SSE4) return values;
    return hn::Or(values, hn::VecFromMask(kF32, hn::Gt(hn::Abs(values), hn::Set(kF32, 2.0F))));
  };
  const hn::Half<std::remove_const_t<decltype(kU16)>> half;
  low = widen(hn::LowerHalf(half, halves));
  high = widen(hn::UpperHalf(half, halves));
}

// One row of floats a query.
struct Rows {
  float* data;
  size_t stride;

  float* operator[](int query) const { return data + query * stride; }
  Rows from(int query, int column) const { return {(*this)[query] + column, stride}; }
};

// sums[q][0 .. kBand) (+)= factors[q][i] * band[i] over `steps`. Prefetches the same steps of the band `next`.
template <int kQueries, bool kAdds, typename Stored>
HWY_NOINLINE void multiply_band(const Stored* band, const Stored* next, Range steps, Rows factors, Rows sums) {
  Floats tile[kQueries][2];
  NYBBLE_UNROLL
  for (int q = 0; q < kQueries; ++q) {
    tile[q][0] = kAdds ? hn::Load(kF32, sums[q]) : hn::Zero(kF32);
    tile[q][1] = kAdds ? hn::Load(kF32, sums[q] + kLanes) : hn::Zero(kF32);
  }
  for (ptrdiff_t i = steps.begin; i < steps.end; ++i) {
    Floats low, high;
    get(band + i * kBand, low, high);
    prefetch(next + i * kBand, 0);
    NYBBLE_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      const Floats factor = hn::Set(kF32, factors[q][i]);
      tile[q][0] = hn::MulAdd(factor, low, tile[q][0]);
      tile[q][1] = hn::MulAdd(factor, high, tile[q][1]);
    }
  }
  NYBBLE_UNROLL
  for (int q = 0; q < kQueries; ++q) {
    hn::Store(tile[q][0], kF32, sums[q]);
    hn::Store(tile[q][1], kF32, sums[q] + kLanes);
  }
}

template <bool kAdds, typename Stored>
void multiply(int queries, const Stored* band, const Stored* next, Range steps, Rows factors, Rows sums) {
  const int height = ceil_div(queries, ceil_div(queries, kRegisterQueries));
  for (int q = 0; q < queries; q += height) {
    with_constant<kRegisterQueries>(std::min(height, queries - q), [&](auto count) HWY_ATTR {
      multiply_band<count(), kAdds>(band, next, steps, factors.from(q, 0), sums.from(q, 0));
    });
  }
}

HWY_INLINE void rotate(float* __restrict first, float* __restrict second, const float* __restrict factors, int half) {
  for (int i = 0; i < half; ++i) {
    const float x = first[i];
    const float y = second[i];
    first[i] = x * factors[i] - y * factors[half + i];
    second[i] = y * factors[i] + x * factors[half + i];
  }
}

// Copies a head to `head`, padded with zeros to whole bands, and applies its norm and RoPE. The norm is padded too.
HWY_INLINE void prepare_head(const float* source, int size, const std::optional<RmsNorm>& norm, const float* factors,
                             int half, float* head) {
  std::fill(std::copy_n(source, size, head), head + round_up(size, kBand), 0.0F);
  if (norm) normalize(head, size, norm->weight.data(), norm->epsilon);
  rotate(head, head + half, factors, half);
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
