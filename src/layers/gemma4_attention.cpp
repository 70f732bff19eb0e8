#include "layers/gemma4_attention.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "checkpoint/config.h"
#include "layers/gemma_blocks.h"

namespace nybble {
namespace {

// transformers gives the last layer full attention, whatever the list says. A model that is cut short has no last
// layer.
std::vector<bool> sliding_layers(const Decoder& decoder) {
  std::vector<bool> slides(decoder.layers());
  for (int layer = 0; layer < decoder.layers(); ++layer) slides[layer] = decoder.slides(layer).value_or(layer % 6 != 5);
  if (std::ssize(decoder.config()["layer_types"].items()) <= decoder.layers()) slides.back() = false;
  return slides;
}

// The keys are layer numbers, which may have leading zeros.
Setting overrides_of_layer(const Setting& per_layer, int layer) {
  Setting found;
  for (const auto& [key, overrides] : per_layer.entries()) {
    int number = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), number);
    if (error != std::errc() || end != key.data() + key.size()) overrides.reject("is not the number of a layer");
    if (number == layer) found = overrides;
  }
  for (const auto& [key, value] : found.entries()) {
    if (key != "head_dim" && key != "num_key_value_heads")
      value.reject("cannot differ between layers; only head_dim and num_key_value_heads can");
  }
  return found;
}

// The makers give the heads of full attention two keys, and transformers saves them as per_layer_config.
AttentionStyle style_of_layer(Decoder& decoder, int layer, bool slides) {
  const Setting& config = decoder.config();
  const bool values_of_keys = !slides && config["attention_k_eq_v"].value_or(false);
  int head_dim = slides ? read_size(config["head_dim"], 0, 4096) : read_size(config["global_head_dim"], 512, 4096);
  Setting kv_heads = values_of_keys ? config["num_global_key_value_heads"] : Setting();
  if (const Setting per_layer = config["per_layer_config"]) {
    const Setting own = overrides_of_layer(per_layer, layer);
    head_dim = read_size(own["head_dim"] | config["head_dim"], 0, 4096);
    kv_heads = own["num_key_value_heads"];
  }
  AttentionStyle style = gemma_attention(decoder, slides, head_dim);
  kv_heads = kv_heads | config["num_key_value_heads"];
  style.kv_heads = read_size(kv_heads);
  if (config["num_attention_heads"].as<int>() % style.kv_heads != 0) kv_heads.reject("must divide num_attention_heads");
  style.score_scale = 1;
  style.value_norm = true;
  style.values_of_keys = values_of_keys;
  return style;
}

}  // namespace

Gemma4Attention::Gemma4Attention(Decoder& decoder) : decoder_(decoder), slides_(sliding_layers(decoder)) {
  const Setting count = decoder.config()["num_kv_shared_layers"];
  first_sharer_ = decoder.layers() - (count.value_or(0) == 0 ? 0 : read_size(count, 0, decoder.layers()));
}

View Gemma4Attention::attend(int layer) {
  const bool slides = slides_[layer];
  AttentionStyle style = style_of_layer(decoder_, layer, slides);
  SharedKv& shared = shared_[slides ? 1 : 0];
  const View input = decoder_.start_layer(layer);
  if (!shares_kv(layer)) {
    const auto next = std::find(slides_.begin() + layer + 1, slides_.end(), slides);
    if (next != slides_.end() && next - slides_.begin() >= first_sharer_) style.lends_to = &shared;
    return decoder_.attention(layer, style, input);
  }
  const AttentionProblem& shape = shared.attention.problem;
  if (shape.head_dim != style.head_dim || shape.kv_heads != style.kv_heads) {
    decoder_.config()["num_kv_shared_layers"].reject(
        fmt::format("leaves layer {} with no earlier layer of its type and its heads to share KV with", layer));
  }
  return decoder_.attention_over(shared, layer, style, input);
}

}  // namespace nybble
