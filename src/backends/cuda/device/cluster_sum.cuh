#pragma once

// Adds up a float4 a thread over the blocks of a cluster along x, in their order. The others write straight into the
// first block's shared memory and count the bytes on its barrier, which needs no fence. Clusters came with Hopper. The
// GEMM for few rows uses this for split-K.

#include "backends/cuda/device/hopper.cuh"

namespace nybble::cuda {

// The first kThreads threads of each block have a value.
template <int kThreads>
class ClusterSum {
 public:
  static constexpr int shared_bytes(int blocks) { return blocks == 1 ? 0 : kPartsAt + (blocks - 1) * kPartBytes; }

  // The whole block calls this.
  NYBBLE_DEVICE ClusterSum(uint8_t* shared, int blocks, int rank) : shared_(shared), blocks_(blocks), rank_(rank) {
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    if (threadIdx.x == 0 && rank == 0) {
      init_barrier(shared_address(shared), 1);
      show_barriers_to_cluster();
    }
    meet_cluster();
#endif
  }

  // True in the first block, which alone gets the total.
  NYBBLE_DEVICE bool add(float4& value) const {
#if __CUDA_ARCH__ >= 900
    if (blocks_ == 1) return true;
    float4* parts = reinterpret_cast<float4*>(shared_ + kPartsAt) + threadIdx.x;
    if (rank_ > 0) {
      send(in_block(shared_address(parts + (rank_ - 1) * kThreads), 0), value, in_block(shared_address(shared_), 0));
      return false;
    }
    if (threadIdx.x == 0) arrive_expecting(shared_address(shared_), (blocks_ - 1) * kPartBytes);
    wait_for_phase(shared_address(shared_), 0);
    for (int other = 0; other < blocks_ - 1; ++other) value += parts[other * kThreads];
#endif
    return true;
  }

 private:
  static constexpr int kPartsAt = sizeof(float4);  // after the barrier
  static constexpr int kPartBytes = kThreads * sizeof(float4);

  uint8_t* shared_;
  int blocks_;
  int rank_;
};

}  // namespace nybble::cuda
