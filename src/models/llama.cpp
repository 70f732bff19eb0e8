#include "checkpoint/config.h"
#include "models/decoder.h"
#include "models/families.h"

namespace nybble {

void describe_llama(const Blueprint& blueprint) {
  Decoder decoder(blueprint);
  const Setting& config = decoder.config();
  const bool attention_bias = config["attention_bias"].value_or(false);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_self_attention(layer, {.qkv_bias = attention_bias, .output_bias = attention_bias});
    decoder.add_gated_mlp(layer, read_size(config["intermediate_size"]),
                          {decoder.silu(), config["mlp_bias"].value_or(false)});
  }
  decoder.finish();
}

}  // namespace nybble
