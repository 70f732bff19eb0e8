#pragma once

// The GEMV for a norm and a few outputs of very many inputs, such as the logits of hyper-connections. The usual one
// would leave those to one or two blocks, after a prologue of its own.

#include "backends/cuda/gemv.h"
#include "ops/linear.h"

namespace nybble::cuda {

inline bool is_narrow(const GroupedLinear& grouped) {
  const LinearProblem& problem = grouped.problem();
  const Scheme& scheme = problem.scheme;
  return grouped.norm && !grouped.routing && !scheme.weights.has_scales() && !scheme.activations &&
         scheme.transform.empty() && problem.outputs <= 2 * kStripRows && problem.inputs > kMaxFusedInputs &&
         problem.inputs % kTileInputs == 0;
}

// For a single token and bf16 weights. Of the prologue it does only the norm, with its gains.
cudaError_t launch_narrow_gemv(const Queue& queue, const GemmArgs& gemm, const Matrix& input,
                               const PrologueArgs& prologue);

}  // namespace nybble::cuda
