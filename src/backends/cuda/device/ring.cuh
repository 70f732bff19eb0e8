#pragma once

// A ring of stages in shared memory, which one warpgroup fills and others empty. `Shape` has kStages, kStageBytes and
// kBarriersAt, where each stage has 16 bytes for its two barriers. It is the producer-consumer pipeline of the wgmma
// GEMM and attention kernels.

#include "backends/cuda/device/hopper.cuh"

namespace nybble::cuda {

template <typename Shape>
struct RingCursor {
  uint32_t base;
  int stage = 0;
  uint32_t parity = 0;

  // The whole block calls this, with the arrivals that fill and that empty a stage.
  static NYBBLE_DEVICE RingCursor start(const void* shared, int fillers, int emptiers) {
    const RingCursor own{shared_address(shared), static_cast<int>(threadIdx.x)};
    if (own.stage < Shape::kStages) {
      init_barrier(own.filled(), fillers);
      init_barrier(own.emptied(), emptiers);
      fence_for_async_units();
    }
    __syncthreads();
    // Behind a shuffle the base stays in a register. Otherwise every turn of a loop works it out again.
    return {__shfl_sync(kAllLanes, own.base, 0)};
  }

  NYBBLE_DEVICE uint32_t data() const { return base + stage * Shape::kStageBytes; }
  NYBBLE_DEVICE const uint8_t* bytes() const { return static_cast<const uint8_t*>(__cvta_shared_to_generic(data())); }
  NYBBLE_DEVICE uint32_t filled() const { return base + Shape::kBarriersAt + 16 * stage; }
  NYBBLE_DEVICE uint32_t emptied() const { return filled() + 8; }
  NYBBLE_DEVICE void wait_until_filled() const { wait_for_phase(filled(), parity); }
  NYBBLE_DEVICE void wait_until_emptied() const { wait_for_phase(emptied(), parity ^ 1); }
  // By less than a lap.
  NYBBLE_DEVICE void advance(int stages = 1) {
    if ((stage += stages) < Shape::kStages) return;
    stage -= Shape::kStages;
    parity ^= 1;
  }
  NYBBLE_DEVICE RingCursor after(int stages) const {
    const uint32_t place = stage + stages;
    return {base, static_cast<int>(place % Shape::kStages), parity ^ place / Shape::kStages % 2};
  }
};

}  // namespace nybble::cuda
