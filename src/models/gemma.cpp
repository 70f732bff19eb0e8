// Gemma 3 and Gemma 4. Each block has a norm before it and after it, and five layers in six have a window and a RoPE of
// their own. Gemma 4 adds wider heads in the others, and by its config experts, per-layer inputs or shared KV.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"
#include "ops/copy/copy.h"

namespace nybble {
namespace {

// Gemma 3's published configs leave out even the sizes that have these values.
constexpr std::string_view kGemma3Defaults = R"({
  "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
  "max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": true,
  "rope_parameters": {"sliding_attention": {"rope_theta": 10000}, "full_attention": {"rope_theta": 1000000}}
})";
constexpr std::string_view kGemma4Common = R"(
  "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true,
  "rope_parameters": {
    "sliding_attention": {"rope_theta": 10000},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}
  })";
constexpr std::string_view kGemma4Reads =
    "attention_bias, final_logit_softcapping, num_kv_shared_layers, per_layer_config, rope_local_base_freq";
// The tokens of images see each other, and text is causal.
constexpr std::string_view kGemma4Fixed = R"({"use_bidirectional_attention": [false, "vision"]})";

bool has_towers(const Blueprint& blueprint) { return static_cast<bool>(blueprint.checkpoint.config()["text_config"]); }

Gating read_gelu(const Setting& config) {
  const Setting activation = config["hidden_activation"];
  if (activation) is_one_of(activation, {"gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast"}, {});
  return Gating::gelu();
}

std::optional<float> read_logit_cap(const Setting& config) {
  const Setting cap = config["final_logit_softcapping"];
  return cap.value_or(0.0) == 0 ? std::nullopt : std::optional(read_positive(cap));
}

void scale_embedding(const Decoder& decoder) {
  const View& residual = decoder.residual();
  decoder.program().add(CopyOp(std::sqrt(static_cast<float>(residual.size()))), {residual}, residual, "embed_tokens");
}

AttentionStyle gemma_attention(Decoder& decoder, bool slides, int head_dim) {
  const bool bias = decoder.config()["attention_bias"].value_or(false);
  return {.qkv_bias = bias,
          .output_bias = bias,
          .head_norms = true,
          .window = slides ? decoder.window() : 0,
          .head_dim = head_dim,
          .rope = decoder.rope_of(slides, head_dim)};
}

View gemma_mlp(Decoder& decoder, int layer, int width) {
  const View input = decoder.normed(decoder.residual(), decoder.name_in(layer, "pre_feedforward_layernorm"));
  return decoder.mlp(decoder.name_in(layer, "mlp"), width, {read_gelu(decoder.config())}, input);
}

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
AttentionStyle gemma4_attention(Decoder& decoder, int layer, bool slides) {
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

// The last layers read the KV of the last earlier layer of their type.
class KvSharing {
 public:
  KvSharing(const Setting& count, std::vector<bool> slides) : count_(count), slides_(std::move(slides)) {
    const int layers = static_cast<int>(slides_.size());
    first_reader_ = layers - (count.value_or(0) == 0 ? 0 : read_size(count, 0, layers));
  }

  bool reads(int layer) const { return layer >= first_reader_; }

  View attend(Decoder& decoder, int layer) {
    const bool slides = slides_[layer];
    AttentionStyle style = gemma4_attention(decoder, layer, slides);
    SharedKv& shared = shared_[slides ? 1 : 0];
    const View input = decoder.start_layer(layer);
    if (!reads(layer)) {
      const auto next = std::find(slides_.begin() + layer + 1, slides_.end(), slides);
      if (next != slides_.end() && next - slides_.begin() >= first_reader_) style.lends_to = &shared;
      return decoder.attention(layer, style, input);
    }
    const AttentionProblem& shape = shared.attention.problem;
    if (shape.head_dim != style.head_dim || shape.kv_heads != style.kv_heads)
      count_.reject(
          fmt::format("leaves layer {} with no earlier layer of its type and its heads to share KV with", layer));
    return decoder.attention_over(shared, layer, style, input);
  }

 private:
  Setting count_;
  std::vector<bool> slides_;
  int first_reader_;
  std::array<SharedKv, 2> shared_;  // of full and of sliding attention
};

std::optional<View> add_per_layer_inputs(Decoder& decoder) {
  const Setting& config = decoder.config();
  const Setting width = config["hidden_size_per_layer_input"];
  if (width.value_or(0) == 0 || is_null_in(config, "hidden_size_per_layer_input")) return std::nullopt;
  const int rows = read_size(config["vocab_size_per_layer_input"]);
  if (rows < config["vocab_size"].as<int>()) config["vocab_size_per_layer_input"].reject("must be at least vocab_size");
  return decoder.per_layer_inputs(read_size(width, 0, 4096), rows);
}

// `own_defaults` are the members of a JSON object.
void describe_gemma4_with(const Blueprint& blueprint, std::string_view own_defaults) {
  const std::string defaults = fmt::format("{{{}, {}}}", kGemma4Common, own_defaults);
  Decoder decoder(blueprint, {.wrapper = "language_model",
                              .rules = {defaults, kGemma4Reads, kGemma4Fixed},
                              .body = has_towers(blueprint) ? "model.language_model." : "model.",
                              .rope_by_layer_type = true});
  const Setting& config = decoder.config();
  std::optional<MoeStyle> moe;
  if (config["enable_moe_block"].value_or(false)) {
    moe = {.routing = decoder.read_routing(),
           .width = read_size(config["moe_intermediate_size"] | config["expert_intermediate_size"]),
           .mlp = {read_gelu(config)}};
  }
  KvSharing sharing(config["num_kv_shared_layers"], sliding_layers(decoder));
  scale_embedding(decoder);
  const std::optional<View> more_inputs = add_per_layer_inputs(decoder);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const auto name = [&](const char* module) { return decoder.name_in(layer, module); };
    decoder.add_normed_to_residual(sharing.attend(decoder, layer), name("post_attention_layernorm"));
    const bool is_wide = sharing.reads(layer) && config["use_double_wide_mlp"].value_or(false);
    const View term = gemma_mlp(decoder, layer, read_size(config["intermediate_size"]) * (is_wide ? 2 : 1));
    if (moe) decoder.add_experts_beside(term, layer, *moe);
    const float factor = decoder.read_scalar(name("layer_scalar"));
    decoder.add_normed_to_residual(term, name("post_feedforward_layernorm"), more_inputs ? 1 : factor);
    if (!more_inputs) continue;
    decoder.add_normed_to_residual(decoder.per_layer_term(layer, *more_inputs, read_gelu(config)),
                                   name("post_per_layer_input_norm"), factor);
  }
  decoder.finish(read_logit_cap(config));
}

}  // namespace

void describe_gemma3(const Blueprint& blueprint) {
  // Beside towers, transformers leaves the logits uncapped and vLLM caps them, so there a cap is refused.
  const std::string reads = fmt::format("attention_bias, query_pre_attn_scalar, rope_local_base_freq{}",
                                        has_towers(blueprint) ? "" : ", final_logit_softcapping");
  Decoder decoder(blueprint, {.norm_offset = 1,
                              .wrapper = has_towers(blueprint) ? "language_model" : "",
                              .rules = {kGemma3Defaults, reads},
                              .rope_by_layer_type = true});
  const Setting& config = decoder.config();
  const int pattern = read_size(config["sliding_window_pattern"], 6);
  scale_embedding(decoder);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const bool slides = decoder.slides(layer).value_or((layer + 1) % pattern != 0);
    AttentionStyle style = gemma_attention(decoder, slides, config["head_dim"].as<int>());
    style.score_scale = 1 / std::sqrt(read_positive(config["query_pre_attn_scalar"]));
    decoder.add_normed_to_residual(decoder.attention(layer, style, decoder.start_layer(layer)),
                                   decoder.name_in(layer, "post_attention_layernorm"));
    decoder.add_normed_to_residual(gemma_mlp(decoder, layer, read_size(config["intermediate_size"])),
                                   decoder.name_in(layer, "post_feedforward_layernorm"));
  }
  decoder.finish(read_logit_cap(config));
}

void describe_gemma4(const Blueprint& blueprint) {
  describe_gemma4_with(blueprint, R"("max_position_embeddings": 131072, "sliding_window": 512,
                                     "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144)");
}

void describe_gemma4_unified(const Blueprint& blueprint) {
  describe_gemma4_with(blueprint, R"("max_position_embeddings": 262144, "sliding_window": 1024)");
}

}  // namespace nybble
