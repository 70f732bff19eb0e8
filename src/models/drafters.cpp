// Drafters that read the main stack's hidden states.

#include <fmt/core.h>

#include "base/error.h"
#include "checkpoint/config.h"
#include "models/families.h"

namespace nybble {
namespace {

constexpr int kBlocksInLayer = 2;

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
  for (int& tap : taps) {
    if (tap < 0 || tap > layers)
      fail("the drafter reads the input of layer {}, but the model has {} layers", tap, layers);
    tap *= kBlocksInLayer;
  }
  return taps;
}

// d2t holds how far each token lies after its logit; t2d says the same the other way round.
std::vector<int32_t> read_draft_tokens(Checkpoint& checkpoint, int logits, int vocabulary) {
  checkpoint.integers_if_stored("t2d", vocabulary);
  const std::vector<float> offsets = checkpoint.integers_if_stored("d2t", logits);
  if (offsets.empty() && logits != vocabulary && checkpoint.stores("lm_head"))
    fail("the drafter has {} of the model's {} tokens, but no tensor d2t to say which", logits, vocabulary);
  std::vector<int32_t> tokens;
  for (const float offset : offsets) {
    const double token = static_cast<double>(tokens.size()) + offset;
    if (token < 0 || token >= vocabulary) fail("tensor d2t names token {}, but the model has {}", token, vocabulary);
    tokens.push_back(static_cast<int32_t>(token));
  }
  return tokens;
}

void reserve_inputs(Model& model, int hidden) {
  model.workspace.reserve(Workspace::kWide, hidden);
  model.workspace.reserve(Workspace::kJoined, std::max(2 * hidden, model.main.feature_columns()));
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
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    const bool slides = decoder.slides(layer).value_or(is_qwen && config["use_sliding_window"].value_or(false) &&
                                                       !is_null_in(config, "sliding_window") &&
                                                       layer >= config["max_window_layers"].value_or(28));
    decoder.add_self_attention(layer, {.qkv_bias = bias,
                                       .output_bias = bias,
                                       .head_norms = is_qwen,
                                       .window = slides ? decoder.window() : 0,
                                       .reads_joined = layer == 0});
    decoder.add_gated_mlp(layer, read_size(config["intermediate_size"]),
                          {decoder.silu(), config["mlp_bias"].value_or(false)});
  }
  decoder.finish_eagle();
}

void Decoder::finish_eagle() {
  const Setting& outer = checkpoint_.config();
  Stack& main = model_.main;
  const int hidden = stack_->hidden_size;
  const int vocabulary = stack_->vocabulary;
  if (outer["target_hidden_size"].value_or(hidden) != main.hidden_size ||
      (hidden != main.hidden_size && !checkpoint_.stores("embed_tokens")))
    fail("the drafter was made for a hidden size of {}, and the model's is {}",
         outer["target_hidden_size"].value_or(hidden), main.hidden_size);
  main.taps = eagle_taps(outer, model_.layers);
  reserve_inputs(model_, hidden);
  const auto norm = [&](const std::string& module, int size) { return model_.add_norm(read_norm(module, size)); };

  Conditioning& how = stack_->conditioning.emplace(Conditioning{&main});
  if ((outer["eagle_config"]["norm_before_fc"] | outer["norm_before_fc"]).value_or(false)) {
    how.feature_norms = {norm("input_norm", main.feature_columns())};
  } else if (outer["fc_norm"].value_or(false)) {
    for (size_t i = 0; i < main.taps.size(); ++i)
      how.feature_norms.push_back(norm(fmt::format("fc_norm.{}", i), main.hidden_size));
  }
  how.reduction = add_split_matrix(model_, read_part({"fc", hidden, main.feature_columns()}, false), {});
  how.token_norm = norm(name_in(0, "input_layernorm"), hidden);
  how.state_norm = norm(name_in(0, "hidden_norm"), hidden);
  how.norms_residual = outer["norm_before_residual"].value_or(false);
  const RmsNorm final_norm = read_norm("norm", hidden);
  if (outer["norm_output"].value_or(false)) how.output_norm = model_.add_norm(final_norm);

  stack_->embedding =
      checkpoint_.stores("embed_tokens") ? add_table({"embed_tokens", vocabulary, hidden}) : main.embedding;
  stack_->vocabulary = read_size(outer["draft_vocab_size"], vocabulary, vocabulary);
  stack_->token_of_logit = read_draft_tokens(checkpoint_, stack_->vocabulary, vocabulary);
  const Module head{"lm_head", stack_->vocabulary, hidden};
  stack_->head = add_split_matrix(model_, with_bias(head, checkpoint_.as_stored(head), false),
                                  {.norm = final_norm, .role = LinearSlot::Role::kHead});
}

// Its head has a norm of its own, so it cannot be the main stack's kernel even where it has the same weights.
void Decoder::add_mtp(FunctionRef<void(int)> add_layer) {
  if (!with_mtp_ || mtp_layers() < 1) return;
  Stack& main = model_.main;
  const int hidden = main.hidden_size;
  const auto name = [&](const char* module) { return name_in(layers(), module); };
  if (checkpoint_.stores(layers_name_) && !checkpoint_.stores(name("eh_proj")))
    fail("the config declares a layer for multi-token prediction, but {} is not stored", name("eh_proj"));
  main.taps = {static_cast<int>(main.blocks.size())};
  reserve_inputs(model_, hidden);
  stack_ = &model_.drafter.emplace();
  stack_->hidden_size = hidden;
  stack_->vocabulary = main.vocabulary;
  stack_->embedding = main.embedding;
  checkpoint_.leave_unread(name("embed_tokens"), "the drafter shares the model's table");

  const RmsNorm final_norm = read_norm(name("shared_head.norm"), hidden);
  const Module merger{name("eh_proj"), hidden, 2 * hidden};
  stack_->conditioning = {.main = &main,
                          .feature_norms = {model_.add_norm(read_norm(body_ + "norm", hidden))},
                          .token_norm = model_.add_norm(read_norm(name("enorm"), hidden)),
                          .state_norm = model_.add_norm(read_norm(name("hnorm"), hidden)),
                          .merger = add_split_matrix(model_, with_bias(merger, checkpoint_.router(merger), false),
                                                     {.role = LinearSlot::Role::kHead}),
                          .output_norm = model_.add_norm(final_norm)};
  add_layer(layers());
  const Module head{name("shared_head.head"), main.vocabulary, hidden};
  if (checkpoint_.stores(head.name)) head_ = with_bias(head, checkpoint_.router(head), false);
  stack_->head = add_split_matrix(model_, head_, {.norm = final_norm, .role = LinearSlot::Role::kHead});
}

}  // namespace nybble
