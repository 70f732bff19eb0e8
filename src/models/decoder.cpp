#include "models/decoder.h"

#include <fmt/core.h>

#include "checkpoint/config.h"

namespace nybble {
namespace {

// transformers has two ways to save a wrapped model: as it was published, and as it stands in memory.
std::string find_body(const Checkpoint& checkpoint, const DecoderStyle& style) {
  const std::string& wrapper = style.wrapper;
  if (wrapper.empty()) return style.bare ? "" : "model.";
  constexpr std::string_view kNorm = "norm";
  const std::string norm = checkpoint.first_stored(
      {wrapper + ".model.norm", wrapper + ".model.language_model.norm", "model.language_model.norm", "model.norm"});
  return norm.substr(0, norm.size() - kNorm.size());
}

}  // namespace

Decoder::Decoder(const Blueprint& blueprint, const DecoderStyle& style)
    : checkpoint_(blueprint.checkpoint),
      model_(blueprint.model),
      stack_(&blueprint.stack),
      with_mtp_(blueprint.with_mtp),
      style_(style),
      defaults_(Setting::parse(style.rules.defaults, "the family's defaults")),
      config_(text_config(checkpoint_.config()).over(defaults_)),
      body_(find_body(checkpoint_, style)),
      layers_name_(checkpoint_.first_stored({body_ + "layers", body_ + "blocks", body_ + "midlayer"})),
      layers_(read_size(config()["num_hidden_layers"], 0, 4096)),
      epsilon_(read_positive(config()["rms_norm_eps"], 1e-6F)) {
  check_config(checkpoint_.config(), style.rules);
  stack_->hidden_size = read_size(config()["hidden_size"]);
  stack_->vocabulary = read_size(config()["vocab_size"]);
  heads_.heads = read_size(config()["num_attention_heads"], 0, 4096);
  heads_.kv_heads = read_size(config()["num_key_value_heads"], heads_.heads);
  if (heads_.heads % heads_.kv_heads != 0) config()["num_key_value_heads"].reject("must divide num_attention_heads");
  heads_.head_dim = read_size(config()["qk_rope_head_dim"] | config()["head_dim"],
                              style.head_dim > 0 ? style.head_dim : stack_->hidden_size / heads_.heads, 4096);
  rope_ = read_rope(text_config(checkpoint_.config()), defaults_, heads_.head_dim);
  if (stack_ != &model_.main) return;
  model_.layers = layers_;
  model_.max_context = rope_.max_context;
}

Setting Decoder::of_layer(const Setting& list, int layer) const {
  if (!list) return list;
  const std::vector<Setting> entries = list.items();
  if (std::ssize(entries) < layers()) list.reject("lists too few layers");
  return entries[layer];
}

std::optional<bool> Decoder::slides(int layer) const {
  const Setting type = of_layer(config()["layer_types"], layer);
  if (!type) return std::nullopt;
  return is_one_of(type, {"sliding_attention"}, {"full_attention", "attention"});
}

int Decoder::window() const {
  if (is_null_in(config(), "sliding_window"))
    text_config(checkpoint_.config())["sliding_window"].reject("is null, but layer_types has sliding_attention");
  return read_size(config()["sliding_window"]);
}

// vLLM would apply such a window, and transformers only to its cache, so the config does not say which is right.
void Decoder::require_full_attention(const std::vector<std::string>& other_types) const {
  const Setting types = config()["layer_types"];
  for (const Setting& type : types.items()) is_one_of(type, {"full_attention", "attention"}, other_types);
  const int window = config()["sliding_window"].value_or(0);
  if (!types && window > 0 && window < rope_.max_context && config()["use_sliding_window"].value_or(true)) {
    config()["sliding_window"].reject(
        "is set, but this family has no windows; to attend to every token, set it to null with --hf-overrides");
  }
}

std::string Decoder::name_in(int layer, std::string_view module) const {
  // EAGLE's own code gives its one layer no number.
  if (layers_name_ == "midlayer") return fmt::format("{}.{}", layers_name_, module);
  return fmt::format("{}.{}.{}", layers_name_, layer, module);
}

RmsNorm Decoder::read_norm(const std::string& module, int size) {
  RmsNorm norm{checkpoint_.vector(module + ".weight", size, 1 - style_.norm_offset), epsilon_};
  for (float& weight : norm.weight) weight += style_.norm_offset;
  return norm;
}

void Decoder::read_kv_format(const std::string& module, AttentionLayer& attention) {
  const std::optional<KvScales> scales = checkpoint_.kv_scales(module, attention.problem.latent);
  attention.problem.fp8 = scales.has_value();
  attention.kv_scales = scales.value_or(KvScales{});
}

Part Decoder::with_bias(const Module& module, ModuleWeights weights, bool biased) {
  Part part{module.name, std::move(weights.scheme), {std::move(weights.source)}};
  if (biased) part.values.bias = checkpoint_.vector(module.name + ".bias", module.outputs, 0);
  return part;
}

int Decoder::mtp_layers() const {
  return (config()["num_nextn_predict_layers"] | config()["num_mtp_layers"]).value_or(0);
}

void Decoder::leave_unread_what_is_not_text() {
  constexpr std::array kTowers = {"vision_tower",          "visual",          "audio_tower", "mm_projector",
                                  "multi_modal_projector", "patch_merge_mlp", "talker",      "token2wav"};
  constexpr std::array kParents = {"", "model.", "thinker.", "thinker.model."};
  for (const char* parent : kParents) {
    for (const char* tower : kTowers) {
      if (!style_.wrapper.empty())
        checkpoint_.leave_unread(fmt::format("{}{}", parent, tower), "only text is supported");
    }
  }
  constexpr const char* kDrafts = "nothing is drafted";
  for (const std::string& parent : {body_, std::string()}) checkpoint_.leave_unread(parent + "mtp", kDrafts);
  const int drafting = std::min(mtp_layers(), 64);
  for (int layer = layers() + (with_mtp_ ? 1 : 0); layer < layers() + drafting; ++layer)
    checkpoint_.leave_unread(fmt::format("{}.{}", layers_name_, layer),
                             with_mtp_ ? "one layer makes all drafts" : kDrafts);
}

SplitMatrix Decoder::add_table(const Module& table) {
  return add_split_matrix(model_, with_bias(table, checkpoint_.floats(table), false),
                          {.role = LinearSlot::Role::kEmbedding});
}

void Decoder::finish() {
  const Module table{body_ + "embed_tokens", stack_->vocabulary, stack_->hidden_size};
  const Module head{
      style_.wrapper.empty() ? "lm_head" : checkpoint_.first_stored({style_.wrapper + ".lm_head", "lm_head"}),
      stack_->vocabulary, stack_->hidden_size};
  const Setting& outer = checkpoint_.config();
  // A stored head is used even where the config says that it is tied: rotations untie it and leave the key.
  const bool tied =
      (outer["tie_word_embeddings"] | outer["thinker_config"]["tie_word_embeddings"] | config()["tie_word_embeddings"])
          .value_or(false) &&
      !(checkpoint_.stores(head.name) && checkpoint_.stores(table.name));
  if (!tied) stack_->embedding = add_table(table);
  head_ = with_bias(
      head, tied ? checkpoint_.tied(head, checkpoint_.stores(head.name) ? head : table) : checkpoint_.as_stored(head),
      false);
  stack_->head = add_split_matrix(
      model_, head_, {.norm = read_norm(body_ + "norm", stack_->hidden_size), .role = LinearSlot::Role::kHead});
  if (tied) stack_->embedding = stack_->head;
  leave_unread_what_is_not_text();
}

}  // namespace nybble
