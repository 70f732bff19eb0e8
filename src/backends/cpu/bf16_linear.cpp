// cpu_bf16: dot products of bf16 pairs, on AVX-512 BF16.
//
// The weights lie in the panels of packing.h. Reading them bounds a few rows, and the dot product instruction bounds
// many.

#include "backends/cpu/code_tables.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"
#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/bf16_linear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET == HWY_AVX3
#include "backends/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

struct Bf16Dot {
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

template <Element kElement>
struct Bf16MicroKernel : BlockMicroKernel<PairWeights<kElement>, Bf16Dot, kBlockInputs, kElement != Element::kBF16> {
  using Tiles = typename Bf16MicroKernel::Tiles;

  static void store_row(const std::optional<ActivationRounding>& rounding, float* values, int count,
                        typename Tiles::Chunk* chunks, int stride) {
    Tiles::for_each_block(rounding, values, count, chunks, stride, [&](int first, float scale, auto block) HWY_ATTR {
      store_pairs<kElement>(hn::Load(kF32, values + first), hn::Load(kF32, values + first + kLanes), block.codes);
      block.scale = scale;
    });
  }
};

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<Linear> load_bf16_linear(const Context& context, [[maybe_unused]] const GroupedLinear& grouped) {
#if HWY_TARGETS & HWY_AVX3
  using enum Element;
  if (context.simd.bf16_dot)
    return N_AVX3::load_by_element<N_AVX3::Bf16MicroKernel, kBF16, kE4M3, kE5M2, kE3M2, kE2M3, kE2M1, kInt4>(context,
                                                                                                             grouped);
#endif
  fail("cpu_bf16 does not run on {}", context.simd.name);
}

}  // namespace nybble::cpu
#endif
