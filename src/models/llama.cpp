#include "models/decoder.h"
#include "models/families.h"

namespace nybble {

std::unique_ptr<Model> describe_llama(Checkpoint& checkpoint) {
  Decoder decoder(checkpoint);
  const bool attention_bias = decoder.config()["attention_bias"].value_or(false);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_self_attention(layer, {.qkv_bias = attention_bias, .output_bias = attention_bias});
    decoder.add_gated_mlp(layer, decoder.config()["mlp_bias"].value_or(false));
  }
  return decoder.finish();
}

}  // namespace nybble
