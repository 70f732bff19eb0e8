#include "backends/reference/kernels.h"

#include "formats/plain_weights.h"

namespace nybble::reference {
namespace {

template <typename Problem>
Objection no_objection(const Platform& /*platform*/, const Problem& /*problem*/, const Arithmetic& /*arithmetic*/) {
  return std::nullopt;
}

}  // namespace

KernelTable kernels() {
  const Kernel<LinearProblem> linear = {
      kEmulation, no_objection<LinearProblem>,
      [](const Platform& platform, const LinearProblem&, const Arithmetic&) -> std::string {
        return platform.device == Device::kCpu ? "dequantized at every call, fp64 sums"
                                               : "dequantized to bf16 at every call, fp32 sums";
      },
      [](const Platform&, const LinearProblem& problem, const Arithmetic&) -> uint64_t {
        return PlainLayout(problem.scheme.weights, problem.inputs).row_bytes() * problem.outputs;
      },
      [](const Platform& platform, const LinearProblem&, const Arithmetic&) {
        return platform.device == Device::kCpu ? 1e-9 : kBf16LinearTolerance;
      }};
  const Kernel<AttentionProblem> attention = {
      kEmulation, no_objection<AttentionProblem>,
      [](const Platform&, const AttentionProblem&, const Arithmetic& arithmetic) -> std::string {
        return arithmetic.float32 ? "one key at a time, fp32 KV" : "one key at a time, bf16 KV";
      },
      [](const Platform& platform, const AttentionProblem& problem, const Arithmetic&) -> uint64_t {
        if (platform.device == Device::kCpu) return sizeof(float) * kPageTokens * problem.cached_values();
        // A GPU pads index keys.
        return sizeof(uint16_t) * kPageTokens * (problem.cached_values() + (-problem.index.dim & 31));
      },
      [](const Platform& platform, const AttentionProblem&, const Arithmetic&) {
        return platform.device == Device::kCpu ? 1e-9 : kBf16AttentionTolerance;
      }};
  return {{linear}, {attention}, {linear}};
}

}  // namespace nybble::reference
