#pragma once

// What the router asks of its kernels: the choice of experts, and the sum of their outputs.

#include "backends/cuda/launches.h"

namespace nybble::cuda {

// Between two experts' counts, which so have a cache line each.
inline constexpr int kCountStride = 32;
inline constexpr int kMaxFusedRouterTokens = 16;
inline constexpr int kFusedRouterInputs = 1024;  // that a block takes

struct RouteArgs {
  RoutingRule rule;
  const float* choice_bias = nullptr;
  Matrix logits;
  int tokens = 0;
  DeviceRoutes routes;
  // Both are zero between launches.
  uint32_t* arrivals = nullptr;
  int* counts = nullptr;
  uint32_t* mailbox = nullptr;  // of RouterGemm::mail_bytes()
};
// For two tokens or more, neither router lets the next kernel start before the last has ended.
cudaError_t launch_route(const Queue& queue, const RouteArgs& args);

// The norm and the GEMM that make the logits of a few fp32 tokens, with bf16 weights.
struct RouterGemm {
  const uint8_t* weights = nullptr;
  WeightLayout layout;
  int outputs = 0;
  Matrix input;
  const float* gains = nullptr;
  float epsilon = 0;

  constexpr int parts() const { return ceil_div(layout.tiles * kTileInputs, kFusedRouterInputs); }
  constexpr int words() const { return round_up(outputs, kStripRows) + 4; }  // for each token and part
  constexpr size_t mail_bytes() const { return sizeof(float) * kMaxFusedRouterTokens * parts() * words(); }
  int shared_bytes(const RouteArgs& route) const {
    return static_cast<int>(sizeof(float)) *
           (route.tokens * (words() + route.rule.experts) + 2 * outputs + route.rule.members());
  }
};
cudaError_t launch_fused_router(const Queue& queue, const RouterGemm& gemm, const RouteArgs& route);

// Adds to fp32, and overwrites bf16.
cudaError_t launch_combine(const Queue& queue, const DeviceRoutes& routes, int top_k, const Matrix& outputs,
                           const Matrix& residual, int tokens);

}  // namespace nybble::cuda
