// Phi-3 and Phi-4: Llama with q, k and v in one matrix and gate and up in another, and an optional window.

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {

void describe_phi3(const Blueprint& blueprint) {
  constexpr ConfigRules kRules = {.defaults = R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
                                                  "original_max_position_embeddings": 4096})",
                                  .fixed = R"({"lm_head_bias": [false]})"};
  Decoder decoder(blueprint, {.rules = kRules});
  const Setting& config = decoder.config();
  const bool has_window = static_cast<bool>(config["sliding_window"]);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    if (decoder.slides(layer).value_or(has_window) != has_window)
      config["layer_types"].reject("must follow sliding_window, which holds for every layer of this family");
    decoder.add_attention(layer, {.window = has_window ? decoder.window() : 0, .fused_qkv = true});
    decoder.add_mlp(layer, read_size(config["intermediate_size"]),
                    {.gating = decoder.silu(), .layout = MlpLayout::kFused});
  }
  decoder.finish();
}

}  // namespace nybble
