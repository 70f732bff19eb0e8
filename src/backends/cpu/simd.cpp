#include "backends/cpu/simd.h"

// clang-format off: our choice of targets must precede Highway.
#include "backends/cpu/targets.h"
#include <hwy/targets.h>
// clang-format on

#include <algorithm>
#include <array>

#include "backends/cpu/amx.h"
#include "backends/cpu/amx_self_test.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace nybble::cpu {
namespace {

constexpr std::array<Simd, 9> kInstructionSets = {{
    {"amx", Target::kAvx512, 16, true, true, true},
    {"avx512_bf16", Target::kAvx512, 16, true, true},
    {"avx512_vnni", Target::kAvx512, 16, true},
    {"avx512", Target::kAvx512, 16, false},
    {"avx2_vnni", Target::kAvx2, 8, true},
    {"avx2", Target::kAvx2, 8, false},
    {"sse4", Target::kSse4, 4, false},
    {"neon_dot", Target::kNeon, 4, true},
    {"neon", Target::kNeon, 4, false},
}};

#if defined(__x86_64__)
// The features that Highway compiles a target for. Its library would say the same, but needs a newer libgcc than the
// wheel may. Every CPU with AVX2 has F16C.
bool runs(Target target) {
  const bool sse4 =
      __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul") && __builtin_cpu_supports("aes");
  const bool avx2 =
      sse4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw");
  return target == Target::kAvx512 ? avx512 : target == Target::kAvx2 ? avx2 : sse4;
}
#endif

// Highway's own VNNI target also needs extensions that Cascade Lake and Alder Lake lack, so the byte dot product is
// detected here and issued by inline assembly.
bool is_supported([[maybe_unused]] const Simd& simd) {
#if defined(__x86_64__)
  if (simd.target == Target::kNeon) return false;
  const bool avx512 = simd.target == Target::kAvx512;
  const int64_t target = avx512 ? HWY_AVX3 : simd.target == Target::kAvx2 ? HWY_AVX2 : HWY_SSE4;
  if ((HWY_TARGETS & target) == 0 || !runs(simd.target)) return false;
  if (simd.bf16_dot && !(__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi"))) return false;
  if (simd.has_amx) {
    static const bool kWorks = amx::is_usable() && amx::passes_self_test();
    if (!kWorks) return false;
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, avx512 ? 0 : 1, &eax, &ebx, &ecx, &edx);
  return !simd.byte_dot || (avx512 ? ecx & bit_AVX512VNNI : eax & bit_AVXVNNI) != 0;
#elif defined(__aarch64__)
  return simd.target == Target::kNeon && (!simd.byte_dot || (::getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0);
#else
  return false;
#endif
}

}  // namespace

const Simd* find_simd(std::string_view name) {
  const auto* simd = std::ranges::find(kInstructionSets, name, &Simd::name);
  return simd == kInstructionSets.end() ? nullptr : simd;
}

std::vector<const Simd*> supported_simd() {
  std::vector<const Simd*> supported;
  for (const Simd& simd : kInstructionSets) {
    if (is_supported(simd)) supported.push_back(&simd);
  }
#if defined(__x86_64__)
  // Intel's cores multiply a pair of bf16 more slowly than two floats.
  const auto pairs = std::ranges::find(supported, find_simd("avx512_bf16"));
  if (__builtin_cpu_is("intel") && pairs != supported.end()) std::iter_swap(pairs, pairs + 1);
#endif
  return supported;
}

// Zen 4 reads one stream a quarter faster than four. Zen 5 decodes FP8 from two almost half as fast again as from one.
// Ice Lake reads four a third faster than one.
int usual_streams() {
#if defined(__x86_64__)
  // Asked once, since a virtual machine traps the instruction.
  static const bool kIsFromZen5On = [] {
    constexpr unsigned kZen5Family = 0x1A;
    std::array<unsigned, 4> words{};
    __get_cpuid(1, words.data(), &words[1], &words[2], &words[3]);
    return (words[0] >> 8 & 0xF) + (words[0] >> 20 & 0xFF) >= kZen5Family;
  }();
  if (__builtin_cpu_is("amd")) return kIsFromZen5On ? 2 : 1;
#endif
  return 4;
}

}  // namespace nybble::cpu
