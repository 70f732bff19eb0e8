#pragma once

// What Gemma 3, Gemma 4 and Muse-Glimmer share beside the Decoder's own functions. Their files in models/ call it.

#include "layers/decoder.h"

namespace nybble {

// hidden_activation, which must be GELU's tanh form.
Gating read_gelu(const Setting& config);
std::optional<float> read_logit_cap(const Setting& config);

// With norms by head, and the window and RoPE of the layer's type.
AttentionStyle gemma_attention(Decoder& decoder, bool slides, int head_dim);
// The layer's MLP of the residual stream under its pre_feedforward_layernorm.
View gemma_mlp(Decoder& decoder, int layer, int width, const Gating& gating);

}  // namespace nybble
