#pragma once

// Wrappers for single PTX instructions, such as mma, ldmatrix and cp.async, and the launch that every CUDA kernel goes
// through.

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <utility>

#include "backends/cuda/queue.h"
#include "ops/linear.h"

#define NYBBLE_DEVICE __device__ __forceinline__

namespace nybble::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
// The least that any supported GPU gives a block.
inline constexpr int kMaxSharedBytes = 99 * 1024;
// Over half of a Hopper multiprocessor's shared memory, so that no two blocks that ask for it share one.
inline constexpr int kLoneBlockBytes = 114 * 1024;

// Every kernel must call wait_for_last_kernel(), before it touches anything that a kernel writes.
template <typename... Parameters, typename... Args>
cudaError_t launch_in_clusters(const Queue& queue, void (*kernel)(Parameters...), dim3 grid, dim3 cluster, int threads,
                               int shared_bytes, const Args&... args) {
  if (shared_bytes > 40 * 1024) {
    const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                    std::max(shared_bytes, kMaxSharedBytes - 1024));
    if (status != cudaSuccess) return status;
  }
  // A multiprocessor cannot divide its L1 cache anew while it has blocks. If a small kernel set it to little shared
  // memory, the GEMM that overlaps it would crowd onto the others, and take twice as long.
  if (queue.overlaps)
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config{grid, dim3(threads), static_cast<size_t>(shared_bytes), queue.stream, attributes, 0};
  if (queue.overlaps) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster.x * cluster.y * cluster.z > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
  if (const std::span<const uint8_t> once = std::exchange(queue.next_reads_once, {}); !once.empty()) {
    attributes[config.numAttrs].id = cudaLaunchAttributeAccessPolicyWindow;
    attributes[config.numAttrs++].val.accessPolicyWindow = {const_cast<uint8_t*>(once.data()), once.size(), 1,
                                                            cudaAccessPropertyStreaming, cudaAccessPropertyStreaming};
  }
  queue.ends_in_gemv = queue.has_old_input = false;
  return cudaLaunchKernelEx(&config, kernel, args...);
}

template <typename... Parameters, typename... Args>
cudaError_t launch(const Queue& queue, void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes,
                   const Args&... args) {
  return launch_in_clusters(queue, kernel, grid, 1, threads, shared_bytes, args...);
}

NYBBLE_DEVICE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NYBBLE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The first block always waits, since the next kernel waits for this one alone.
NYBBLE_DEVICE void await_operands(bool is_needed) {
  let_next_kernel_start();
  if (is_needed || (blockIdx.x | blockIdx.y | blockIdx.z) == 0) wait_for_last_kernel();
}

NYBBLE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// No cache hint: with one, ptxas 13.0 emits an illegal instruction if part of `to` is in a uniform register.
NYBBLE_DEVICE void copy_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Reads only `bytes` of the 16, and writes zeros for the rest.
NYBBLE_DEVICE void copy_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Otherwise it writes zeros, and `from` may be anything.
NYBBLE_DEVICE void copy_async_if(bool reads, uint32_t to, const void* from) {
  asm volatile(
      "{\n.reg .pred ignores;\nsetp.eq.u32 ignores, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, ignores;\n}"
      :
      : "r"(to), "l"(from), "r"(int{reads})
      : "memory");
}

NYBBLE_DEVICE void copy_word_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Into the L2 cache, which is safe even while the last kernel still writes there.
NYBBLE_DEVICE void prefetch_line(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

NYBBLE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
NYBBLE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Where 16-byte chunk `chunk` of a row lies in shared memory, moved so that eight rows never share a bank.
template <int kRowBytes>
NYBBLE_DEVICE uint32_t swizzled(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (kRowBytes == 64 ? (row >> 1) & 3 : row & 7)) * 16;
}

// Four 8 x 8 matrices of 16-bit values; each eight lanes give the addresses of one's rows.
NYBBLE_DEVICE uint4 load_matrices(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

NYBBLE_DEVICE uint4 load_matrices_transposed(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

// sums (16 x 8) += a (16 x 16) times b (16 x 8). Lane 4g + t holds columns 2t and 2t + 1 of rows g (x, y) and g + 8.
NYBBLE_DEVICE void multiply_add(float4& sums, const uint4& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Pairs of bf16 in one register.
NYBBLE_DEVICE __nv_bfloat162 as_pair(uint32_t bits) { return *reinterpret_cast<const __nv_bfloat162*>(&bits); }
NYBBLE_DEVICE uint32_t as_bits(__nv_bfloat162 pair) { return *reinterpret_cast<const uint32_t*>(&pair); }
NYBBLE_DEVICE uint32_t make_pair(float low, float high) { return as_bits(__floats2bfloat162_rn(low, high)); }
NYBBLE_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) { return as_bits(__hmul2_rn(as_pair(a), as_pair(b))); }
NYBBLE_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) { return as_bits(__hsub2_rn(as_pair(a), as_pair(b))); }
// One half of a pair, twice. The instruction that uses it does this for nothing.
NYBBLE_DEVICE uint32_t spread_half(uint32_t pair, int high) {
  return as_bits(high != 0 ? __high2bfloat162(as_pair(pair)) : __low2bfloat162(as_pair(pair)));
}
NYBBLE_DEVICE uint16_t to_bf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

// The nearest two codes, in the low half. Only code for Ada and later asks for it.
NYBBLE_DEVICE uint32_t encode_e4m3(float low, float high) {
  uint16_t codes = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
#endif
  return codes;
}

// (bits & mask) | other as one instruction, which the compiler splits when both are constants.
NYBBLE_DEVICE uint32_t mask_or(uint32_t bits, uint32_t mask, uint32_t other) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(other));
  return result;
}

// The bits of `set` under the mask, and of `clear` elsewhere.
NYBBLE_DEVICE uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(set), "r"(clear), "r"(mask));
  return result;
}

// Over each run of `lanes` lanes, a power of two. All of them get the result.
template <typename T, typename Combine>
NYBBLE_DEVICE T reduce_lanes(T value, int lanes, Combine combine) {
  for (int distance = 1; distance < lanes; distance *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// Over the block, in a fixed order. `neutral` must change nothing when combined.
template <typename T, typename Combine>
NYBBLE_DEVICE T reduce_block(T value, T neutral, Combine combine) {
  __shared__ T of_warps[kWarp];
  value = reduce_lanes(value, kWarp, combine);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = threadIdx.x % kWarp < blockDim.x / kWarp ? of_warps[threadIdx.x % kWarp] : neutral;
  __syncthreads();
  return reduce_lanes(value, kWarp, combine);
}

NYBBLE_DEVICE void operator+=(float4& sum, const float4& part) {
  sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
}

struct Add {
  NYBBLE_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  template <typename T>
  NYBBLE_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Takes the first of the highest keys out, as a warp. All lanes get its index.
NYBBLE_DEVICE int take_best(uint32_t* keys, int count, int lane) {
  uint32_t best = 0;
  int index = count;
  for (int i = lane; i < count; i += kWarp) {
    if (keys[i] > best) {
      best = keys[i];
      index = i;
    }
  }
  index = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? index : count);
  __syncwarp();
  if (lane == 0 && index < count) keys[index] = 0;
  __syncwarp();
  return index;
}

// Counts a block in. True in the last of `blocks` to arrive, which then sees what the others wrote, and resets the
// count.
NYBBLE_DEVICE bool arrives_last(uint32_t* arrivals, uint32_t blocks) {
  __threadfence();
  __syncthreads();
  const bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(arrivals, blocks - 1) == blocks - 1);
  if (last) __threadfence();
  return last;
}

NYBBLE_DEVICE float gated(const Gating& gating, float gate, float up) {
  gate = gating.clamp_gate(gate);
  return __fdividef(gate, 1 + __expf(-gating.sigmoid_input(gate))) * gating.factor_of(up);
}

}  // namespace nybble::cuda
