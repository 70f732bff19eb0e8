#include "checkpoint/config.h"
#include "models/decoder.h"
#include "models/families.h"

namespace nybble {

void describe_gpt_oss(const Blueprint& blueprint) {
  Decoder decoder(blueprint, {.head_dim = 64});
  const Setting& config = decoder.config();
  const bool bias = config["attention_bias"].value_or(true);
  const MixtureStyle mixture{.routing = decoder.read_routing(),
                             .width = read_size(config["intermediate_size"]),
                             .mlp = {.gating = decoder.clamped_swiglu(), .biased = true, .interleaved = true},
                             .router = "router"};
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const Setting type = decoder.of_layer(config["layer_types"], layer);
    const bool slides = type ? is_one_of(type, {"sliding_attention"}, {"full_attention"}) : layer % 2 == 0;
    decoder.add_self_attention(layer, {.qkv_bias = bias,
                                       .output_bias = bias,
                                       .sinks = true,
                                       .window = slides ? read_size(config["sliding_window"], 128) : 0});
    decoder.add_mixture(layer, mixture);
  }
  decoder.finish();
}

}  // namespace nybble
