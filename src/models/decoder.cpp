#include "models/decoder.h"

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "models/projection.h"
#include "models/rope.h"

namespace nybble {

Decoder::Decoder(Checkpoint& checkpoint, int head_dim)
    : checkpoint_(checkpoint),
      model_(std::make_unique<Model>()),
      layers_(read_size(config()["num_hidden_layers"], 0, 4096)),
      epsilon_(read_positive(config()["rms_norm_eps"], 1e-6F)) {
  model_->hidden_size = read_size(config()["hidden_size"]);
  model_->vocabulary = read_size(config()["vocab_size"]);
  heads_.heads = read_size(config()["num_attention_heads"], 0, 4096);
  heads_.kv_heads = read_size(config()["num_key_value_heads"], heads_.heads);
  if (heads_.heads % heads_.kv_heads != 0) config()["num_key_value_heads"].reject("must divide num_attention_heads");
  heads_.head_dim = read_size(config()["head_dim"], head_dim > 0 ? head_dim : model_->hidden_size / heads_.heads, 4096);
  RopeConfig rope = read_rope(config(), heads_.head_dim);
  rope_ = std::move(rope.rope);
  model_->max_context = rope.max_context;
}

std::string Decoder::name_in(int layer, std::string_view module) {
  return fmt::format("model.layers.{}.{}", layer, module);
}

std::unique_ptr<Model> Decoder::finish() {
  const auto add = [&](LinearSlot::Role role, const Module& module, const ModuleWeights& weights) {
    const LinearLayer layer{{weights.scheme, module.outputs, module.inputs}, {{weights.source, {}}}};
    return &model_->linears.emplace_back(LinearSlot{{module.name}, layer, role});
  };
  const Module table{"model.embed_tokens", model_->vocabulary, model_->hidden_size};
  const Module head{"lm_head", model_->vocabulary, model_->hidden_size};
  // A stored head is used even where the config says that it is tied: rotations untie it and leave the key.
  if (config()["tie_word_embeddings"].value_or(false) &&
      !(checkpoint_.stores(head.name) && checkpoint_.stores(table.name))) {
    const ModuleWeights shared = checkpoint_.tied(head, checkpoint_.stores(head.name) ? head : table);
    model_->embedding = model_->head = add(LinearSlot::Role::kHead, head, shared);
  } else {
    model_->embedding = add(LinearSlot::Role::kEmbedding, table, checkpoint_.floats(table));
    model_->head = add(LinearSlot::Role::kHead, head, checkpoint_.as_stored(head));
  }
  model_->head->layer.norm = read_norm(checkpoint_, "model.norm", model_->hidden_size, epsilon_);
  return std::move(model_);
}

}  // namespace nybble
