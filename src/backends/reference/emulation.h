#pragma once

// The definition of every op: short, plain, summed in double, and never tuned. HostBackend runs these, and every other
// kernel is tested against them.

#include <memory>
#include <span>

#include "backends/reference/host_backend.h"

namespace nybble::reference {

double dot(std::span<const float> a, std::span<const float> b);
void normalize(const RmsNorm& norm, std::span<float> values);
void transform_inputs(const InputTransform& transform, std::span<float> values);
void round_activations(const ActivationRounding& rounding, std::span<float> values);
void rotate(const Rope& rope, const RopePosition& position, std::span<float> head);
// Scores the `listed` tokens if there are any, and else so many of the likeliest.
TokenScores score_tokens(std::span<const float> logits, int32_t chosen, int likeliest,
                         std::span<const uint32_t> listed);
int32_t draw_token(std::span<const float> logits, const SamplingRow& row);

std::unique_ptr<Linear> emulate_linear(HostBackend& backend, const GroupedLinear& grouped);
std::unique_ptr<Router> make_router(HostBackend& backend, const Routing& routing);
std::unique_ptr<Attention> emulate_attention(HostBackend& backend, const AttentionLayer& layer);

}  // namespace nybble::reference
