#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {

void describe_llama(const Blueprint& blueprint) {
  Decoder decoder(blueprint, {.rules = {.reads = "attention_bias, mlp_bias, bias, qkv_bias"}});
  decoder.require_full_attention();
  const Setting& config = decoder.config();
  // vLLM also reads `bias` and `qkv_bias`, which models converted from InternLM have.
  const bool output_bias = config["attention_bias"].value_or(false) || config["bias"].value_or(false);
  const bool qkv_bias = config["qkv_bias"].value_or(output_bias);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, {.qkv_bias = qkv_bias, .output_bias = output_bias});
    decoder.add_mlp(layer, read_size(config["intermediate_size"]),
                    {decoder.silu(), config["mlp_bias"].value_or(false)});
  }
  decoder.finish();
}

}  // namespace nybble
