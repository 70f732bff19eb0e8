#pragma once

// What CUDA's own GEMMs offer the kernels around them. The emulation, and a GEMM that a tool has wrapped, do not.

#include "backends/cuda/routing_launches.h"

namespace nybble::cuda {

class TunedLinear {
 public:
  virtual ~TunedLinear() = default;

  // It does nothing and returns false if the layer has no kernel that does both.
  virtual bool multiply_and_route(const Matrix& input, const RouteArgs& route) = 0;
  // For an earlier GEMM to carry out.
  virtual Prefetch prefetch() const = 0;
};

}  // namespace nybble::cuda
