// Mistral: Llama with an optional window. Mistral 3 is a vision tower beside a language model, which its config names.

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr std::string_view kMistralDefaults = R"("max_position_embeddings": 131072, "sliding_window": 4096)";

// transformers takes a config with layer_types for Ministral, whose layers may differ.
void describe_dense(Decoder decoder) {
  const Setting& config = decoder.config();
  const bool has_window = config["sliding_window"] && !is_null_in(config, "sliding_window");
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, {.window = decoder.slides(layer).value_or(has_window) ? decoder.window() : 0});
    decoder.add_mlp(layer, read_size(config["intermediate_size"]), {decoder.silu()});
  }
  decoder.finish();
}

// `own_defaults` are the members of a JSON object. Beside a tower, the head is tied unless the config says otherwise.
Decoder mistral_decoder(const Blueprint& blueprint, std::string_view own_defaults, DecoderStyle style = {}) {
  const bool has_tower = blueprint.has_towers();
  const std::string defaults = fmt::format(R"({{"tie_word_embeddings": {}, {}}})", has_tower, own_defaults);
  style.wrapper = has_tower ? "language_model" : "";
  style.rules.defaults = defaults;
  return Decoder(blueprint, style);
}

}  // namespace

void describe_mistral(const Blueprint& blueprint) { describe_dense(mistral_decoder(blueprint, kMistralDefaults)); }

void describe_mistral3(const Blueprint& blueprint) {
  const Setting type = blueprint.checkpoint.config()["text_config"]["model_type"];
  if (type) is_one_of(type, {"mistral", "ministral"}, {});
  describe_mistral(blueprint);
}

}  // namespace nybble
