#include "checkpoint/config.h"
#include "models/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

// Published configs name a window that they do not use.
int window_of(const Setting& config, int layer) {
  if (!config["use_sliding_window"].value_or(false) || !config["sliding_window"]) return 0;
  const std::vector<Setting> types = config["layer_types"].items();
  if (!types.empty() && layer >= std::ssize(types)) config["layer_types"].reject("lists too few layers");
  const bool slides =
      types.empty() ? layer >= config["max_window_layers"].value_or(28) : types[layer].keyword() == "sliding_attention";
  return slides ? read_size(config["sliding_window"]) : 0;
}

std::unique_ptr<Model> describe_qwen(Decoder decoder, AttentionStyle style) {
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    style.window = window_of(decoder.config(), layer);
    decoder.add_self_attention(layer, style);
    decoder.add_gated_mlp(layer, false);
  }
  return decoder.finish();
}

}  // namespace

std::unique_ptr<Model> describe_qwen2(Checkpoint& checkpoint) {
  return describe_qwen(Decoder(checkpoint), {.qkv_bias = true});
}

std::unique_ptr<Model> describe_qwen3(Checkpoint& checkpoint) {
  const bool bias = checkpoint.config()["attention_bias"].value_or(false);
  return describe_qwen(Decoder(checkpoint, 128), {.qkv_bias = bias, .output_bias = bias, .head_norms = true});
}

}  // namespace nybble
