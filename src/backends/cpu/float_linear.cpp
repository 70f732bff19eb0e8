// cpu_float: weights decoded to exactly their fp32 values, then one fused multiply-add for each input.
//
// A lane holds one weight of one output, and is multiplied by an activation broadcast to every lane. Activations are
// plain floats, already rounded if the scheme says so.
//
// The weights lie in the panels of packing.h. Reading and decoding them bounds a few rows, and the multiply-adds bound
// many.

#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"
#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/float_linear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/linear-inl.h"
#include "backends/cpu/rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// A weight format decodes input `i` of vector `v` of a row of units, to its value / kStep before zero point and scale.
template <Element kFormat>
struct FloatWeights;

template <>
struct FloatWeights<Element::kF32> {
  static constexpr int kUnitBytes = 4;
  static HWY_INLINE Floats decode(const uint8_t* units, int v, int /*i*/) {
    return hn::BitCast(kF32, hn::LoadU(kU8, units + v * kVectorBytes));
  }
};

template <>
struct FloatWeights<Element::kF16> {
  static constexpr int kUnitBytes = 2;
  static HWY_INLINE Floats decode(const uint8_t* units, int v, int /*i*/) {
    return hn::PromoteTo(kF32, load_narrow<hwy::float16_t>(units + v * kLanes * kUnitBytes));
  }
};

template <>
struct FloatWeights<Element::kBF16> {
  static constexpr int kUnitBytes = 4;
  static HWY_INLINE Floats decode(const uint8_t* units, int v, int i) {
    const Ints pairs = hn::BitCast(kI32, hn::LoadU(kU8, units + v * kVectorBytes));
    return i == 0 ? low_bf16(pairs) : high_bf16(pairs);
  }
};

// Floats of 6 or 8 bits. A step's codes go through memory as fp16, since a load widens half a vector without a shuffle.
template <Element kFormat>
struct FloatWeights {
  static constexpr int kUnitBytes = 2;
  static constexpr float kStep = kHalfStep<kFormat>;
  using Staged = FloatWeights<Element::kF16>;

  // Writes input `i` of the vectors v and v + 1.
  static HWY_INLINE void stage(const uint8_t* units, int v, int i, int16_t* halves) {
    const auto unit = [&](int index, int back = 0) HWY_ATTR {
      return hn::BitCast(kU16, hn::LoadU(kU8, units + index * kPanelRows * kUnitBytes + v / 2 * kVectorBytes - back));
    };
    const auto codes = hn::BitCast(kI16, i / 2 < 3 ? unit(i / 2) : fourth_sixes(unit(0), unit(1), unit(2)));
    // A load from one byte earlier saves a shift, but costs more where it always crosses a line. A header comes first.
    const auto even = bit_width(kFormat) == 8 && kVectorBytes < kCacheLine
                          ? as_halves<kFormat, 1>(hn::BitCast(kI16, unit(0, 1)))
                          : as_halves<kFormat, 0>(codes);
    hn::Store(i % 2 == 0 ? even : as_halves<kFormat, 1>(codes), kI16, halves + i * kPanelRows + v * kLanes);
  }
};

// Byte `i` of each lane, as a signed number.
HWY_INLINE Floats byte_of_lanes(Bytes bytes, int i) {
  return hn::ConvertTo(kF32, hn::ShiftRight<24>(hn::ShiftLeftSame(hn::BitCast(kI32, bytes), 24 - 8 * i)));
}

template <>
struct FloatWeights<Element::kE2M1> {
  static constexpr int kUnitBytes = 4;
  static constexpr float kStep = 0.5F;
  static HWY_INLINE Floats decode(const uint8_t* units, int v, int i) {
    return byte_of_lanes(doubled_e2m1<0>(nibbles(units + v * kVectorBytes, i >= 4)), i % 4);
  }
};

template <>
struct FloatWeights<Element::kInt4> {
  static constexpr int kUnitBytes = 4;
  static constexpr float kStep = 1;
  static HWY_INLINE Floats decode(const uint8_t* units, int v, int i) {
    const Ints shifted =
        hn::ShiftRightSame(hn::BitCast(kI32, hn::LoadU(kU8, units + v * kVectorBytes)), i % 4 * 8 + i / 4 * 4);
    return hn::ConvertTo(kF32, hn::And(shifted, hn::Set(kI32, 0x0F)));
  }
};

template <>
struct FloatWeights<Element::kInt8> {
  static constexpr int kUnitBytes = 1;
  static constexpr float kStep = 1;
  static HWY_INLINE Floats decode(const uint8_t* units, int v, int /*i*/) {
    return hn::ConvertTo(kF32, hn::PromoteTo(kI32, load_narrow<uint8_t>(units + v * kLanes)));
  }
};

// The sums of kRows rows by kVectors vectors of outputs, in registers.
template <int kRows, int kVectors>
struct SumTile {
  HWY_INLINE explicit SumTile(const float* sums) {
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[r][v] = hn::Load(kF32, sums + r * kPanelRows + v * kLanes);
    }
  }

  template <typename Chunk>
  HWY_INLINE void add(const Floats* weights, const Chunk* chunks, size_t input) {
    Floats w[kVectors];
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) w[v] = weights[v];
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats x = hn::Set(kF32, chunks[r].values[input]);
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[r][v] = hn::MulAdd(w[v], x, tile[r][v]);
    }
  }

  HWY_INLINE void store(float* sums) const {
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) hn::Store(tile[r][v], kF32, sums + r * kPanelRows + v * kLanes);
    }
  }

  Floats tile[kRows][kVectors];
};

// What does not depend on the weight format.
struct FloatTiles {
  static constexpr int kChunkInputs = kExpandedBytes / (kPanelVectors * kVectorBytes);
  static constexpr int kDirectRows = 2;
  static constexpr int kLeastAmxRows = 0;
  static constexpr int kTileRows = HWY_ARCH_X86 ? 6 : 5;

  struct Chunk {
    float values[kChunkInputs];
  };
  struct Expanded {
    Floats weights[kChunkInputs][kPanelVectors];
  };

  static void store_row(const std::optional<ActivationRounding>& rounding, float* values, int count, Chunk* chunks,
                        int stride) {
    for (int first = 0; rounding && first < count;) {
      const int end = rounding->group == 0 ? count : std::min(count, first + rounding->group);
      const Floats scale = hn::Set(kF32, quantize_group(*rounding, values + first, end - first));
      for (; first < end; first += kLanes)
        hn::Store(hn::Mul(hn::Load(kF32, values + first), scale), kF32, values + first);
    }
    for (int first = 0; first < count; first += kChunkInputs, chunks += stride) {
      std::copy_n(values + first, std::min(kChunkInputs, count - first), chunks->values);
    }
  }

  template <int kRows>
  static HWY_NOINLINE void multiply(const Expanded& expanded, int inputs, const Chunk* chunks, float* sums,
                                    Lookahead ahead) {
    constexpr int kRun = 8;
    constexpr int kVectors = kRegisters == 32 || kRows <= 2 ? kPanelVectors : 2;
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      SumTile<kRows, kVectors> tile(sums + first * kLanes);
      for (size_t run = 0; run < inputs; run += kRun) {
        ahead.step<kChunkInputs / kRun * kPanelVectors / kVectors>();
#pragma GCC unroll 1
        for (size_t input = run; input < run + kRun; ++input) tile.add(&expanded.weights[input][first], chunks, input);
      }
      tile.store(sums + first * kLanes);
    }
  }
};

template <Element kElement>
struct FloatMicroKernel : FloatTiles {
  using Weights = FloatWeights<kElement>;
  static constexpr int kUnitBytes = Weights::kUnitBytes;
  static constexpr int kBits = bit_width(kElement);
  static constexpr int kUnitInputs = kBits == 6 ? 4 * kUnitBytes : 8 * kUnitBytes / kBits;
  static constexpr int kStepInputs = is_wide_float(kElement) ? 128 / kBits : 16;

  // Calls visit(input, weights of the panel's rows) for the inputs of one step.
  template <typename Visit>
  static HWY_INLINE void decode(const PanelCursor& cursor, const Visit& visit) {
    Floats scales[kPanelVectors];
    Floats zeros[kPanelVectors];
    if constexpr (!is_wide_float(kElement)) {
      cursor.load_scales(0, scales);
      NYBBLE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        scales[v] = hn::Mul(scales[v], hn::Set(kF32, Weights::kStep));
        if constexpr (is_integer(kElement)) zeros[v] = hn::ConvertTo(kF32, cursor.zero_points(kElement, v));
      }
    }
    const auto decode_as = [&]<typename Stored, int kInputs>(const uint8_t* units, size_t first) HWY_ATTR {
      NYBBLE_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        Floats weights[kPanelVectors];
        NYBBLE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          weights[v] = Stored::decode(units, v, i);
          if constexpr (is_integer(kElement)) weights[v] = hn::Sub(weights[v], zeros[v]);
          if constexpr (!is_wide_float(kElement)) weights[v] = hn::Mul(weights[v], scales[v]);
        }
        visit(first + i, weights);
      }
    };
    const auto units_of = [&](size_t input) { return cursor.codes() + input * kPanelRows * kBits / 8; };
    if constexpr (requires { typename Weights::Staged; }) {
      alignas(kVectorBytes) int16_t halves[kStepInputs][kPanelRows];
      NYBBLE_UNROLL
      for (int input = 0; input < kStepInputs; ++input) {
        const int first = input / kUnitInputs * kUnitInputs;
        NYBBLE_UNROLL
        for (int v = 0; v < kPanelVectors; v += 2) Weights::stage(units_of(first), v, input - first, halves[first]);
      }
      asm("" : "+m"(halves));  // or the compiler keeps them in registers
      NYBBLE_UNROLL
      for (size_t input = 0; input < kStepInputs; ++input)
        decode_as.template operator()<typename Weights::Staged, 1>(reinterpret_cast<uint8_t*>(halves[input]), input);
    } else {
#pragma GCC unroll 1
      for (size_t input = 0; input < kStepInputs; input += kUnitInputs)
        decode_as.template operator()<Weights, kUnitInputs>(units_of(input), input);
    }
  }

  template <int kRows>
  static HWY_INLINE void multiply_packed(const PanelCursor& cursor, const Chunk* chunks, size_t first, float* sums) {
    SumTile<kRows, kPanelVectors> tile(sums);
    decode(cursor, [&](size_t input, const Floats* weights) HWY_ATTR { tile.add(weights, chunks, first + input); });
    tile.store(sums);
  }

  static HWY_NOINLINE HWY_FLATTEN void expand(PanelCursor& start, int inputs, Expanded& expanded) {
    PanelCursor cursor = start;
    for (size_t first = 0; first < inputs; first += kStepInputs, cursor.advance(kStepInputs)) {
      decode(cursor, [&](size_t input, const Floats* weights) HWY_ATTR {
        NYBBLE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) expanded.weights[first + input][v] = weights[v];
      });
    }
    start = cursor;
  }
};

std::unique_ptr<Linear> load(const Context& context, const GroupedLinear& grouped) {
  using enum Element;
  return load_by_element<FloatMicroKernel, kF32, kF16, kBF16, kE4M3, kE5M2, kE2M3, kE3M2, kE2M1, kInt4, kInt8>(context,
                                                                                                               grouped);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<Linear> load_float_linear(const Context& context, const GroupedLinear& grouped) {
  decltype(&load_float_linear) const kernel = NYBBLE_FOR_TARGET(context.simd.target, load);
  return kernel(context, grouped);
}

}  // namespace nybble::cpu
#endif
