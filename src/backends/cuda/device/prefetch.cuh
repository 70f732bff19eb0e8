#pragma once

// Memory lies idle while attention or a router works on a few tokens. The GEMM after them is on the multiprocessors by
// then, and one of its warps fetches later weights into the L2 cache until the wait is over.
//
// It keeps below the rate of memory, since a full queue would hold up the small loads that everything waits for. Pieces
// go in the order of their reversed bits, so that however soon it stops, every block of the later GEMM gains alike.

#include "backends/cuda/device/hopper.cuh"
#include "backends/cuda/launches.h"

namespace nybble::cuda {

// The whole block calls this, and then waits for the last kernel as usual.
NYBBLE_DEVICE void prefetch_while_waiting(const Prefetch& prefetch, int warp) {
#if __CUDA_ARCH__ >= 900
  constexpr uint32_t kMaxShares = 128;
  __shared__ uint64_t has_ended;
  const uint32_t share = blockIdx.y * gridDim.x + blockIdx.x;
  const uint32_t shares = min(gridDim.x * gridDim.y, kMaxShares);
  if (prefetch.bytes == 0 || share >= shares) return;
  const uint32_t barrier = shared_address(&has_ended);
  if (threadIdx.x == 0) init_barrier(barrier, 1);
  __syncthreads();
  if (warp == 0) {
    wait_for_last_kernel();
    if (threadIdx.x == 0) arrive(barrier);
  }
  if (warp != 1) return;
  const uint32_t cycles = Prefetch::kPieceBytes * shares / prefetch.bytes_a_cycle;
  uint32_t due = clock();
#pragma unroll 1
  for (uint32_t i = share; i < prefetch.bytes / Prefetch::kPieceBytes; i += shares, due += cycles) {
    do {
      uint32_t is_over;
      asm volatile(
          "{\n.reg .pred over;\nmbarrier.test_wait.parity.shared::cta.b64 over, [%1], 0;\nselp.u32 %0, 1, 0, over;\n}"
          : "=r"(is_over)
          : "r"(barrier)
          : "memory");
      if (is_over != 0) return;
    } while (static_cast<int32_t>(static_cast<uint32_t>(clock()) - due) < 0);
    const uint8_t* piece = prefetch.weights + size_t{Prefetch::kPieceBytes} * __umulhi(__brev(i), prefetch.pieces);
    if (threadIdx.x % kWarp == 0)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece), "n"(Prefetch::kPieceBytes) : "memory");
  }
#endif
}

}  // namespace nybble::cuda
