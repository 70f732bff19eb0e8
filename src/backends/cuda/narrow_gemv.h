#pragma once

// The GEMV for a norm and a few outputs, such as the logits of hyper-connections. The usual one would
// leave those to a few blocks.

#include "backends/cuda/gemv.h"
#include "ops/linear.h"

namespace nybble::cuda {

// Its weights are bf16, and of the prologue it does only the norm, with its gains. The fused router asks the same.
inline bool fits_narrow_gemv(const GroupedLinear& grouped) {
  const LinearProblem& problem = grouped.problem();
  const Scheme& scheme = problem.scheme;
  return grouped.norm && !grouped.routing && !scheme.weights.has_scales() && !scheme.activations &&
         scheme.transform.empty() && problem.inputs % kTileInputs == 0;
}

// For a single token, in fp32.
cudaError_t launch_narrow_gemv(const Queue& queue, const GemmArgs& gemm, const PrologueArgs& prologue);

}  // namespace nybble::cuda
