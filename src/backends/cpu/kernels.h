#pragma once

// The kernels, as the back end loads them. Each takes only what its row of the kernel table accepts.

#include <array>
#include <memory>
#include <span>

#include <vector>

#include "backends/cpu/simd.h"
#include "backends/cpu/workspace.h"
#include "backends/reference/host_backend.h"

namespace nybble::cpu {

// What a kernel borrows from its back end.
struct Context {
  const Simd& simd;
  reference::HostBackend& backend;
  Workspace& workspace;
  Work& work;
};
const Context& context_of(Backend& backend);

// How many places in memory a thread may read side by side.
inline constexpr std::array kStreamCounts = {1, 2, 4, 8};
// The bytes by which prefetches lead each of several streams. A single one is left to the hardware.
inline constexpr int kStreamLead = 2048;

// The factor that makes every value of an activation element a whole number that fits int8, or 0 if none does.
// Those of E3M2 fit only int16.
constexpr int integer_factor(Element element) {
  using enum Element;
  return is_integer(element) ? 1 : element == kE2M1 ? 2 : element == kE2M3 ? 8 : element == kE3M2 ? 16 : 0;
}

// Values that the cache holds for one page of one KV head: keys, unless they are the values, and values padded to two
// vectors.
constexpr int key_values(const AttentionProblem& shape) { return shape.latent ? 0 : kPageTokens * shape.head_dim; }
constexpr int page_values(const AttentionProblem& shape, int lanes) {
  return key_values(shape) + kPageTokens * round_up(shape.head_dim, 2 * lanes);
}

inline constexpr int kWidestAmxHead = 512;
constexpr bool attends_on_amx(const Simd& simd, const AttentionProblem& shape, const Arithmetic& arithmetic) {
  return simd.has_amx && !arithmetic.float32 && arithmetic.may_approximate && !shape.fp8 && !shape.latent &&
         shape.index.dim == 0 && shape.head_dim % kPageTokens == 0 && shape.head_dim <= kWidestAmxHead;
}

// cpu_amx sums so many inputs under one scale. Longer chunks are faster, but groups of 128 are usual for INT4 and FP8.
constexpr int amx_chunk_inputs(Element weights) {
  return weights == Element::kInt4 || bit_width(weights) == 8 ? 128 : 256;
}

// Whether it keeps activations to 13 bits under the largest of their block, so that a block's sum is exact.
constexpr bool sums_whole_numbers_on_amx(const Scheme& scheme) {
  using enum Element;
  const Element weights = scheme.weights.element;
  return (weights == kInt4 || weights == kE2M1 || weights == kE2M3) &&
         (!scheme.activations || integer_factor(scheme.activations->element) != 0);
}

std::unique_ptr<Linear> load_amx_linear(const Context& context, const GroupedLinear& grouped);
std::unique_ptr<Linear> load_int8_linear(const Context& context, const GroupedLinear& grouped);
std::unique_ptr<Linear> load_bf16_linear(const Context& context, const GroupedLinear& grouped);
std::unique_ptr<Linear> load_float_linear(const Context& context, const GroupedLinear& grouped);
std::unique_ptr<Attention> load_paged_attention(const Context& context, const AttentionLayer& layer);

// What the emulation draws from finite logits. `scratch` does not grow if it has room for them.
int32_t draw_token(const Simd& simd, std::span<const float> logits, const SamplingRow& row,
                   std::vector<float>& scratch);

// Bytes a second from a buffer of this size, and products of bytes a second from registers.
Work measure_ceilings(const Simd& simd, ThreadPool& pool, size_t bytes);

}  // namespace nybble::cpu
