// EAGLE-3: a drafter of Llama's or Qwen3's layers, in a checkpoint of its own, that reads hidden states of the model.

#include <fmt/core.h>

#include "base/error.h"
#include "checkpoint/config.h"
#include "models/families.h"

namespace nybble {
namespace {

// The layers whose inputs it reads. The number after the last stands for that one's output.
std::vector<int> eagle_taps(const Setting& config, int layers) {
  constexpr const char* kKey = "eagle_aux_hidden_state_layer_ids";
  std::vector<int> taps;
  for (const Setting& layer : (config[kKey] | config["eagle_config"][kKey]).items()) taps.push_back(layer.as<int>());
  // vLLM also takes these two lists, of which the first counts outputs.
  if (taps.empty()) {
    for (const Setting& layer : config["target_layer_ids"].items())
      taps.push_back(std::min(layer.as<int>(), 1 << 20) + 1);
  }
  if (taps.empty()) {
    for (const Setting& layer : config["eagle_config"]["layer_ids"].items()) taps.push_back(layer.as<int>());
  }
  if (taps.empty()) taps = {2, layers / 2, layers - 3};
  if (taps.size() > 64) config[kKey].reject("lists more than 64 layers");
  if (const Setting count = config["num_aux_hidden_states"] | config["num_aux_layers"];
      count && count.as<int>() != std::ssize(taps))
    count.reject(fmt::format("must be the {} layers that the drafter reads", taps.size()));
  if (const Setting reads = config["eagle_config"]["use_aux_hidden_state"]; !reads.value_or(true))
    reads.reject("is false; only drafters that read hidden states from inside the model are supported");
  refuse_unknown_model_keys(config["eagle_config"]);
  for (const int tap : taps) {
    if (tap < 0 || tap > layers)
      fail("the drafter reads the input of layer {}, but the model has {} layers", tap, layers);
  }
  return taps;
}

}  // namespace

bool is_eagle3(const Setting& config) {
  const std::vector<Setting> architectures = config["architectures"].items();
  return config["speculators_model_type"].keyword() == "eagle3" ||
         (!architectures.empty() && architectures.front().keyword().find("eagle3") != std::string::npos) ||
         (!config["speculators_model_type"] && config["draft_vocab_size"]);
}

void describe_eagle3(const Blueprint& blueprint) {
  const Setting config = text_config(blueprint.checkpoint.config());
  const bool is_qwen = config["model_type"] && is_one_of(config["model_type"], {"qwen3"}, {"llama"});
  const ConfigRules rules = {is_qwen ? R"({"max_position_embeddings": 32768, "sliding_window": 4096})" : "{}",
                             "attention_bias, mlp_bias", is_qwen ? R"({"qk_norm": [true]})" : "{}"};
  Decoder decoder(blueprint, {.head_dim = is_qwen ? 128 : 0, .bare = true, .rules = rules});
  const bool bias = config["attention_bias"].value_or(false);
  const View joined = decoder.start_eagle(eagle_taps(blueprint.checkpoint.config(), blueprint.program.layers));
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const bool slides = decoder.slides(layer).value_or(is_qwen && config["use_sliding_window"].value_or(false) &&
                                                       !is_null_in(config, "sliding_window") &&
                                                       layer >= config["max_window_layers"].value_or(28));
    const AttentionStyle style = {
        .qkv_bias = bias, .output_bias = bias, .head_norms = is_qwen, .window = slides ? decoder.window() : 0};
    decoder.add_to_residual(decoder.attention(layer, style, layer == 0 ? joined : decoder.start_layer(layer)));
    decoder.add_mlp(layer, read_size(config["intermediate_size"]),
                    {decoder.silu(), config["mlp_bias"].value_or(false)});
  }
  decoder.finish_eagle();
}

}  // namespace nybble
