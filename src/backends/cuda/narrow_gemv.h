#pragma once

// The GEMV for a norm and a few outputs, such as the logits of a router or of hyper-connections. The usual one would
// leave those to a few blocks.

#include "backends/cuda/gemv.h"
#include "backends/cuda/routing_launches.h"
#include "ops/linear.h"

namespace nybble::cuda {

// Its weights are bf16, and of the prologue it does only the norm, with its gains.
inline bool fits_narrow_gemv(const GroupedLinear& grouped) {
  const LinearProblem& problem = grouped.problem();
  const Scheme& scheme = problem.scheme;
  return grouped.norm && !grouped.routing && !scheme.weights.has_scales() && !scheme.activations &&
         scheme.transform.empty() && problem.inputs % kTileInputs == 0;
}

// Both are for a single token, in fp32. The second chooses its experts too.
cudaError_t launch_narrow_gemv(const Queue& queue, const GemmArgs& gemm, const PrologueArgs& prologue);
cudaError_t launch_route_by_gemv(const Queue& queue, const GemmArgs& gemm, const PrologueArgs& prologue,
                                 const RouteArgs& route);

}  // namespace nybble::cuda
