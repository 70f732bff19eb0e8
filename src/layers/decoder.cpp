#include "layers/decoder.h"

#include <fmt/core.h>

#include <utility>

#include "checkpoint/config.h"
#include "ops/add/add.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/gather_rows/gather_rows.h"
#include "ops/rms_norm/rms_norm.h"
#include "ops/soft_cap/soft_cap.h"

namespace nybble {
namespace {

// transformers has two ways to save a wrapped model: as it was published, and as it stands in memory.
std::string find_body(Checkpoint& checkpoint, const DecoderStyle& style) {
  const std::string& wrapper = style.wrapper;
  // A model that was saved without its head has lost a level.
  for (const char* parent : {"", "language_model."}) {
    if (checkpoint.pooling() && checkpoint.stores(fmt::format("{}layers", parent))) return parent;
  }
  if (style.names.may_lack_parent) return checkpoint.stores("model.layers") ? "model." : "";
  if (wrapper.empty() && style.body.empty()) return style.bare ? "" : "model.";
  const std::string& norm = style.names.final_norm;
  const std::string published = style.body.empty() ? wrapper + ".model." : style.body;
  const std::string stored =
      checkpoint.first_stored({published + norm, wrapper + ".model." + norm, wrapper + ".model.language_model." + norm,
                               "model.language_model." + norm, "model." + norm});
  return stored.substr(0, stored.size() - norm.size());
}

}  // namespace

Decoder::Decoder(const Blueprint& blueprint, const DecoderStyle& style)
    : checkpoint_(blueprint.checkpoint),
      program_(blueprint.program),
      stack_(&blueprint.stack),
      with_mtp_(blueprint.with_mtp),
      max_model_len_(blueprint.max_model_len),
      towers_(blueprint.towers),
      style_(style),
      defaults_(Setting::parse(style.rules.defaults, "the family's defaults")),
      config_(text_config(checkpoint_.config()).over(defaults_)),
      body_(find_body(checkpoint_, style)),
      layers_name_(checkpoint_.first_stored({body_ + "layers", body_ + "blocks", body_ + "midlayer"})),
      layers_(read_size(config()["num_hidden_layers"], 0, 4096)),
      epsilon_(read_positive(config()[style.names.epsilon], 1e-6F)) {
  check_config(checkpoint_.config(), style.rules);
  stack_->hidden_size = read_size(config()["hidden_size"]);
  stack_->vocabulary = read_size(config()["vocab_size"]);
  heads_.heads = read_size(config()["num_attention_heads"], 0, 4096);
  heads_.kv_heads = read_size(config()["num_key_value_heads"], heads_.heads);
  if (heads_.heads % heads_.kv_heads != 0) config()["num_key_value_heads"].reject("must divide num_attention_heads");
  if (style.without_rope) {
    rope_.max_context = read_size(config()["max_position_embeddings"], 0, 1 << 30);
  } else {
    heads_.head_dim = read_size(config()["qk_rope_head_dim"] | config()["head_dim"],
                                style.head_dim > 0 ? style.head_dim : stack_->hidden_size / heads_.heads, 4096);
    const RopeUse use = {style.rope_head_dim > 0 ? style.rope_head_dim : heads_.head_dim, max_model_len_,
                         style.scales_queries};
    rope_ = style.rope_by_layer_type ? read_rope_of_layer_type(text_config(checkpoint_.config()), defaults_, true, use)
                                     : read_rope(text_config(checkpoint_.config()), defaults_, use);
  }
  if (towers_ != nullptr && towers_->mrope) read_mrope(*towers_->mrope);
  stack_->residual = program_.add_value("residual", ValueType::kFloat32, stack_->hidden_size);
  if (!style.bare) {
    embedding_node_ = program_.nodes.size();
    program_.add(EmbeddingOp(), {}, residual(), body_ + style.names.embedding);
  }
  if (stack_ != &program_.main) return;
  program_.layers = layers_;
  program_.max_context = rope_.max_context;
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

Rope Decoder::rope_of(bool slides, int head_dim) {
  RopeConfig own =
      read_rope_of_layer_type(text_config(checkpoint_.config()), defaults_, slides, {head_dim, max_model_len_});
  if (stack_ == &program_.main) program_.max_context = std::max(program_.max_context, own.max_context);
  return std::move(own.rope);
}

std::string Decoder::name_in(int layer, std::string_view module) const {
  // EAGLE's own code gives its one layer no number.
  if (layers_name_ == "midlayer") return fmt::format("{}.{}", layers_name_, module);
  if (!mtp_layers_name_.empty() && layer >= layers_)
    return fmt::format("{}.{}.{}", mtp_layers_name_, layer - layers_, module);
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
  Part part{module.name, std::move(weights.scheme), {std::move(weights.source)}, {module.outputs, module.inputs}};
  if (biased) part.values.bias = checkpoint_.vector(module.name + ".bias", module.outputs, 0);
  return part;
}

Part Decoder::read_output(const Module& module, bool biased) {
  Part part = read_part(module, biased);
  if (block_factor_ == 1) return part;
  std::vector<float> bias = std::exchange(part.values.bias, {});
  for (float& value : bias) value *= block_factor_;
  part = part.times(block_factor_);
  part.values.bias = std::move(bias);
  return part;
}

int Decoder::mtp_layers() const {
  return (config()["num_nextn_predict_layers"] | config()["num_mtp_layers"]).value_or(0);
}

void Decoder::leave_unread_what_does_not_run() {
  constexpr std::array kTowers = {"vision_tower",          "visual",          "audio_tower",     "mm_projector",
                                  "multi_modal_projector", "patch_merge_mlp", "talker",          "token2wav",
                                  "embed_vision",          "embed_audio",     "vision_embedder", "vision_adapter",
                                  "vision_projection",     "vision_model",    "connector"};
  constexpr std::array kParents = {"", "model.", "thinker.", "thinker.model."};
  for (const char* parent : kParents) {
    for (const char* tower : kTowers) {
      const std::string module = fmt::format("{}{}", parent, tower);
      if (style_.wrapper.empty() || (towers_ != nullptr && std::ranges::count(towers_->modules, module) > 0)) continue;
      checkpoint_.leave_unread(module, towers_ != nullptr ? towers_->why_skipped : "only text is read here");
    }
  }
  constexpr const char* kDrafts = "nothing is drafted";
  for (const std::string& parent : {body_, std::string()}) {
    if (!with_mtp_) checkpoint_.leave_unread(parent + "mtp", kDrafts);
  }
  const int drafting = std::min(mtp_layers(), 64);
  for (int layer = layers() + (with_mtp_ ? 1 : 0); layer < layers() + drafting; ++layer)
    checkpoint_.leave_unread(fmt::format("{}.{}", layers_name_, layer),
                             with_mtp_ ? "one layer makes all drafts" : kDrafts);
}

void Decoder::add_norm(const std::string& module, RmsNorm norm, const View& input, const View& output) {
  program_.add(RmsNormOp(std::move(norm)), {input}, output, module);
}

View Decoder::normed(const View& input, const std::string& module) {
  const View output = program_.add_value(module, ValueType::kActivation, input.size());
  add_norm(module, read_norm(module, input.size()), input, output);
  return output;
}

void Decoder::scale_embedding(float factor) {
  if (factor != 1) program_.add(CopyOp(factor), {residual()}, residual(), "embed_tokens");
}

void Decoder::norm_embedding() {
  add_norm("embed_tokens", {std::vector<float>(stack_->hidden_size, 1), epsilon_}, residual(), residual());
}

View Decoder::start_layer(int layer) {
  take_media(layer);
  stack_->layer_starts.push_back(program_.nodes.size());
  return normed(residual(), name_in(layer, style_.names.input_norm));
}

void Decoder::add_to_residual(const View& term) { program_.add(AddOp(), {term}, sum(), program_.value_of(term).name); }

View Decoder::project(Part part, const View& input) {
  const std::string module = part.module;
  const View output = program_.add_value(module, ValueType::kFloat32, part.outputs());
  return program_.add(GemmOp({std::move(part)}), {input}, output, module);
}

void Decoder::project_split(Part part, GemmRole role, const View& input, const View& output, const Op* table) {
  const std::string module = part.module;
  GemmOp gemm({std::move(part)}, role);
  gemm.splits_outputs = true;
  gemm.table = table;
  program_.add(std::move(gemm), {input}, output, module);
}

std::shared_ptr<const Op> Decoder::make_embedding(const Module& table, bool has_weights) {
  auto embedding = std::make_shared<EmbeddingOp>();
  if (has_weights) embedding->own = with_bias(table, checkpoint_.table(table), false);
  embedding->vocabulary = table.outputs;
  embedding->table = embedding.get();
  return embedding;
}

View Decoder::of_outputs(const char* name, ValueType type, int columns) {
  return program_.add_value({name, type, columns, 1, true});
}

View Decoder::add_final_norm(const std::string& module, const std::string& norm_module, const RmsNorm& norm,
                             const HeadStyle& style, const View& output) {
  stack_->layer_starts.push_back(program_.nodes.size());
  const View sampled = of_outputs("sampled rows", ValueType::kFloat32, stack_->hidden_size);
  program_.add(GatherRowsOp(), {residual()}, sampled, module);
  if (style.without_norm) {
    program_.add(CopyOp(), {sampled}, output, module);
  } else {
    add_norm(norm_module, norm, sampled, output);
  }
  return sampled;
}

void Decoder::shape_logits(const std::string& module, const HeadStyle& style) {
  if (style.factor != 1) program_.add(CopyOp(style.factor), {stack_->logits}, stack_->logits, module);
  if (style.cap) program_.add(SoftCapOp(*style.cap), {stack_->logits}, stack_->logits, module);
}

View Decoder::add_head(Part head, const std::string& norm_module, const RmsNorm& norm, const Op* table,
                       const HeadStyle& style) {
  const std::string module = head.module;
  const View input = of_outputs("final norm", ValueType::kActivation, stack_->hidden_size);
  const View sampled = add_final_norm(module, norm_module, norm, style, input);
  stack_->logits = of_outputs("logits", ValueType::kFloat32, stack_->vocabulary);
  project_split(std::move(head), GemmRole::kHead, input, stack_->logits, table);
  shape_logits(module, style);
  program_.add(SampleOp(), {}, stack_->logits, module);
  return sampled;
}

// What stands in place of the logits is the final state, or a logit for each label. Nothing is sampled.
void Decoder::add_pooler(const Pooling& pooling, const std::string& norm_module, const RmsNorm& norm,
                         const HeadStyle& style) {
  const bool embeds = pooling.task == Pooling::Task::kEmbed;
  const int hidden = stack_->hidden_size;
  const View state = stack_->logits =
      of_outputs("final norm", embeds ? ValueType::kFloat32 : ValueType::kActivation, hidden);
  add_final_norm("pooler", norm_module, norm, style, state);
  if (embeds) return;
  const std::vector<int32_t>& tokens = pooling.label_tokens;
  for (const int32_t token : tokens) {
    if (token < 0 || token >= stack_->vocabulary) fail("the label's token {} is outside the model's vocabulary", token);
  }
  const Module classifier{"score", 1, hidden};
  Part labels = tokens.empty() ? with_bias(classifier, checkpoint_.router(classifier), false) : head_.select(tokens);
  const std::string module = labels.module;
  stack_->logits = of_outputs("logits", ValueType::kFloat32, labels.outputs());
  program_.add(GemmOp({std::move(labels)}, GemmRole::kHead), {state}, stack_->logits, module);
  if (!tokens.empty()) shape_logits(module, style);
}

void Decoder::finish(const HeadStyle& style) {
  take_media(layers_);
  const Module table{checkpoint_.first_stored({body_ + style_.names.embedding, body_ + "embed_tokens"}),
                     stack_->vocabulary, stack_->hidden_size};
  const Module head{style_.wrapper.empty() || !style_.body.empty()
                        ? checkpoint_.first_stored({style_.names.head, "lm_head"})
                        : checkpoint_.first_stored({style_.wrapper + ".lm_head", "lm_head"}),
                    stack_->vocabulary, stack_->hidden_size};
  const Setting& outer = checkpoint_.config();
  constexpr const char* kTie = "tie_word_embeddings";
  // The wrapper's word holds, unless only the language model's explains why no head is stored.
  const bool lacks_head = checkpoint_.stores(table.name) && !checkpoint_.stores(head.name);
  const bool says_tied = (outer[kTie] | outer["thinker_config"][kTie] | config()[kTie]).value_or(false) ||
                         (lacks_head && text_config(outer)[kTie].value_or(false));
  if (says_tied) checkpoint_.share_codes(table, head);
  // A stored head is used even where the config says that it is tied: rotations untie it and leave the key.
  const bool tied = says_tied && !(checkpoint_.stores(head.name) && checkpoint_.stores(table.name));
  const Module& stored = checkpoint_.stores(head.name) ? head : table;
  // A GEMM's kernel looks up only floats.
  const bool head_looks_up = tied && !checkpoint_.stores_quantized_table(stored);
  const std::optional<Pooling>& pooling = checkpoint_.pooling();
  program_.nodes[embedding_node_].op = stack_->embedding = make_embedding(table, !head_looks_up || pooling);
  if (!pooling || !pooling->label_tokens.empty()) {
    head_ = with_bias(head, tied ? checkpoint_.tied(head, stored) : checkpoint_.as_stored(head), false);
  } else {
    checkpoint_.leave_unread(head.name, "the model pools");
  }
  const std::string norm = body_ + style_.names.final_norm;
  RmsNorm final_norm;
  if (style.plain_norm) {
    final_norm = {checkpoint_.vector(norm + ".weight", stack_->hidden_size, 1), epsilon_};
  } else if (!style.without_norm) {
    final_norm = read_norm(norm, stack_->hidden_size);
  }
  if (pooling) {
    add_pooler(*pooling, norm, final_norm, style);
  } else {
    add_head(head_, norm, final_norm, head_looks_up ? stack_->embedding.get() : nullptr, style);
  }
  leave_unread_what_does_not_run();
}

}  // namespace nybble
