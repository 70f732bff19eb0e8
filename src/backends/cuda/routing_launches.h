#pragma once

// What the router asks of its kernels: the choice of experts, and the sum of their outputs.

#include "backends/cuda/launches.h"

namespace nybble::cuda {

struct RouteArgs {
  RoutingRule rule;
  const float* choice_bias = nullptr;
  Matrix logits;
  int tokens = 0;
  DeviceRoutes routes;
  uint32_t* arrivals = nullptr;
  uint32_t* mailbox = nullptr;  // a word for each logit
};
cudaError_t launch_route(const Queue& queue, const RouteArgs& args);
// Adds to fp32, and overwrites bf16.
cudaError_t launch_combine(const Queue& queue, const DeviceRoutes& routes, int top_k, const Matrix& outputs,
                           const Matrix& residual, int tokens);

}  // namespace nybble::cuda
