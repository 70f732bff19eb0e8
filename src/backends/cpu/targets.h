#pragma once

// Include this before any header of Highway. It limits the targets to those that simd.h names.

#include "backends/cpu/simd.h"

#if defined(__x86_64__)

#ifndef NYBBLE_X86_TARGETS
#define NYBBLE_X86_TARGETS (HWY_AVX3 | HWY_AVX2 | HWY_SSE4)
#endif
// Highway insists on one target that needs no CPU feature. We compile no kernel for it.
#define HWY_DISABLED_TARGETS (~(NYBBLE_X86_TARGETS | HWY_EMU128 | HWY_SCALAR))
// Whether the current pass of foreach_target.h compiles kernels.
#define NYBBLE_KERNEL_PASS (HWY_TARGET & NYBBLE_X86_TARGETS)
// The address of a function's version for a Target, or null if there is none.
#define NYBBLE_FOR_TARGET(target, function)                \
  ((target) == Target::kAvx512 ? HWY_CHOOSE_AVX3(function) \
   : (target) == Target::kAvx2 ? HWY_CHOOSE_AVX2(function) \
                               : HWY_CHOOSE_SSE4(function))

#elif defined(__aarch64__)

#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define NYBBLE_KERNEL_PASS 1
#define NYBBLE_FOR_TARGET(target, function) ((target) == Target::kNeon ? &HWY_STATIC_DISPATCH(function) : nullptr)

#else

#define HWY_COMPILE_ONLY_STATIC
#define NYBBLE_KERNEL_PASS 0
#define NYBBLE_FOR_TARGET(target, function) (static_cast<void>(target), nullptr)

#endif

// The arrays of a register tile stay in registers only if every loop over them is unrolled.
#define NYBBLE_UNROLL _Pragma("GCC unroll 16")
