#pragma once

#include <cstdint>
#include <string>

namespace nybble {

enum class Device { kCpu, kCuda };

// All that kernel selection may know of a machine, which need not be this one.
struct Platform {
  std::string name;
  Device device = Device::kCpu;
  std::string simd;            // CPU: the instruction set that the kernels run, or empty if none will do
  int compute_capability = 0;  // CUDA: 90 for sm_90
  uint64_t memory_bytes = 0;   // free for a model; 0 if unknown
};

// What the user asked of the arithmetic, beyond what the checkpoint declares.
struct Arithmetic {
  bool float32 = false;          // activations and KV stay in fp32
  bool may_approximate = true;   // a kernel may round activations that the scheme does not
  bool batch_invariant = false;  // always so on the CPU
};

}  // namespace nybble
