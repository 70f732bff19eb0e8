#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr ConfigRules kGptOssRules = {.defaults = R"({
      "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "sliding_window": 128, "rope_theta": 150000,
      "rope_parameters": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false}
    })",
                                      .reads = "attention_bias, swiglu_alpha, swiglu_limit",
                                      .fixed = R"({"mlp_bias": [true]})"};

}  // namespace

void describe_gpt_oss(const Blueprint& blueprint) {
  Decoder decoder(blueprint, {.head_dim = 64, .rules = kGptOssRules});
  const Setting& config = decoder.config();
  const bool bias = config["attention_bias"].value_or(true);
  const MoeStyle moe{.routing = decoder.read_routing(),
                     .width = read_size(config["intermediate_size"]),
                     .mlp = {.gating = decoder.clamped_swiglu(), .biased = true, .layout = MlpLayout::kInterleaved},
                     .router = "router"};
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const bool slides = decoder.slides(layer).value_or(layer % 2 == 0);
    decoder.add_attention(
        layer, {.qkv_bias = bias, .output_bias = bias, .sinks = true, .window = slides ? decoder.window() : 0});
    decoder.add_moe(layer, moe);
  }
  decoder.finish();
}

}  // namespace nybble
