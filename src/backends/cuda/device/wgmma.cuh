#pragma once

// Wrappers for wgmma, Hopper's asynchronous matrix product that four warps issue together, for the GEMM and attention
// kernels.

#include "backends/cuda/device/hopper.cuh"

namespace nybble::cuda {

// Between writing the registers of a wgmma and issuing it.
NYBBLE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NYBBLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
NYBBLE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving work on these registers across a fence or a wait.
NYBBLE_DEVICE void pin(uint4& r) { asm volatile("" : "+r"(r.x), "+r"(r.y), "+r"(r.z), "+r"(r.w)::"memory"); }
NYBBLE_DEVICE void pin(int4& r) { asm volatile("" : "+r"(r.x), "+r"(r.y), "+r"(r.z), "+r"(r.w)::"memory"); }
NYBBLE_DEVICE void pin(float4& r) { asm volatile("" : "+f"(r.x), "+f"(r.y), "+f"(r.z), "+f"(r.w)::"memory"); }
template <typename T, int kCount>
NYBBLE_DEVICE void pin(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(registers[i]);
}

// Operand B: rows of 128 bytes, placed by swizzled<128>() from a multiple of 1,024. `address` may be inside the first.
// A row is one of its columns. Transposed, a row is 64 columns of one of its rows, and more lie a panel further on.
NYBBLE_DEVICE uint64_t swizzled_rows(uint32_t address, uint32_t panel_bytes = 16) {
  constexpr uint64_t kEightRows = 1024 / 16;
  return uint64_t{1} << 62 | kEightRows << 32 | (panel_bytes / 16 << 16 | (address & 0x3FFFF) / 16);
}

// The order in which warpgroups issue. It uses the named barriers from 1 to kGroups.
template <int kGroups>
struct Turns {
  int group;
  bool are_taken = true;  // not while some warpgroup has no queries

  NYBBLE_DEVICE void start() const {
    if (group == kGroups - 1) pass();
  }
  NYBBLE_DEVICE void wait() const {
    if (kGroups > 1 && are_taken) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }
  NYBBLE_DEVICE void pass() const {
    if (kGroups > 1 && are_taken)
      asm volatile("bar.arrive %0, 256;" ::"r"(group + 1 == kGroups ? 1 : 2 + group) : "memory");
  }
};

enum class Sums { kAnew, kKept };

// sums (64 x 8n) += a (64 x k) times b (k x 8n), k being 32 bytes. A warp holds 16 rows, laid out as in n of mma.sync's
// products. `kOperand` is the type of a, and of b too, but that either FP8 meets E4M3. Only bf16 can be transposed.
// The instruction names every register, so it is spelled out for each n.
#define NYBBLE_NAMES_2 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NYBBLE_NAMES_4 NYBBLE_NAMES_2 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NYBBLE_NAMES_8 NYBBLE_NAMES_4 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NYBBLE_NAMES_12 NYBBLE_NAMES_8 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NYBBLE_NAMES_16 NYBBLE_NAMES_12 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NYBBLE_NAMES_20 NYBBLE_NAMES_16 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NYBBLE_NAMES_24 NYBBLE_NAMES_20 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NYBBLE_SUM(kind, i) kind(sums[i].x), kind(sums[i].y), kind(sums[i].z), kind(sums[i].w)
#define NYBBLE_SUMS_2(kind, i) NYBBLE_SUM(kind, i), NYBBLE_SUM(kind, i + 1)
#define NYBBLE_SUMS_4(kind, i) NYBBLE_SUMS_2(kind, i), NYBBLE_SUMS_2(kind, i + 2)
#define NYBBLE_SUMS_8(kind, i) NYBBLE_SUMS_4(kind, i), NYBBLE_SUMS_4(kind, i + 4)
#define NYBBLE_SUMS_16(kind, i) NYBBLE_SUMS_8(kind, i), NYBBLE_SUMS_8(kind, i + 8)
#define NYBBLE_SUMS_20(kind, i) NYBBLE_SUMS_16(kind, i), NYBBLE_SUMS_4(kind, i + 16)
#define NYBBLE_SUMS_24(kind, i) NYBBLE_SUMS_16(kind, i), NYBBLE_SUMS_8(kind, i + 16)
#define NYBBLE_ISSUE(n, shape, kind, operands)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" shape " {" NYBBLE_NAMES_##n "}, " operands ";" \
               : NYBBLE_SUMS_##n(kind, 0)                                                         \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{kSums == Sums::kKept}),  \
                 "n"(int{kTransposed}))
#define NYBBLE_WGMMA(n, columns, operands, transposes)                                                            \
  template <Element kOperand = Element::kBF16, Sums kSums = Sums::kKept, bool kTransposed = false, typename Four> \
  NYBBLE_DEVICE void multiply_add_async(Four(&sums)[n], const uint4& a, uint64_t b) {                             \
    if constexpr (kOperand == Element::kBF16) {                                                                   \
      NYBBLE_ISSUE(n, columns "k16.f32.bf16.bf16", "+f", operands ", 1, 1, " transposes);                         \
    } else if constexpr (kOperand == Element::kE4M3) {                                                            \
      NYBBLE_ISSUE(n, columns "k32.f32.e4m3.e4m3", "+f", operands ", 1, 1");                                      \
    } else if constexpr (kOperand == Element::kE5M2) {                                                            \
      NYBBLE_ISSUE(n, columns "k32.f32.e5m2.e4m3", "+f", operands ", 1, 1");                                      \
    } else {                                                                                                      \
      NYBBLE_ISSUE(n, columns "k32.s32.s8.s8", "+r", operands);                                                   \
    }                                                                                                             \
  }
NYBBLE_WGMMA(2, "16", "{%8,%9,%10,%11}, %12, %13", "%14")
NYBBLE_WGMMA(4, "32", "{%16,%17,%18,%19}, %20, %21", "%22")
NYBBLE_WGMMA(8, "64", "{%32,%33,%34,%35}, %36, %37", "%38")
NYBBLE_WGMMA(16, "128", "{%64,%65,%66,%67}, %68, %69", "%70")
NYBBLE_WGMMA(20, "160", "{%80,%81,%82,%83}, %84, %85", "%86")
NYBBLE_WGMMA(24, "192", "{%96,%97,%98,%99}, %100, %101", "%102")

// The same in bf16, with operand A in shared memory too.
#define NYBBLE_SHARED_WGMMA(n, columns, operands)                                                                   \
  template <Sums kSums = Sums::kKept>                                                                               \
  NYBBLE_DEVICE void multiply_shared_async(float4(&sums)[n], uint64_t a, uint64_t b) {                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" columns "k16.f32.bf16.bf16 {" NYBBLE_NAMES_##n "}, " operands  \
                                                                                                    ", 1, 1, 0, 0;" \
                 : NYBBLE_SUMS_##n("+f", 0)                                                                         \
                 : "l"(a), "l"(b), "n"(int{kSums == Sums::kKept}));                                                 \
  }
NYBBLE_SHARED_WGMMA(4, "32", "%16, %17, %18")
NYBBLE_SHARED_WGMMA(8, "64", "%32, %33, %34")
NYBBLE_SHARED_WGMMA(16, "128", "%64, %65, %66")

}  // namespace nybble::cuda
