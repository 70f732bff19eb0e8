#include <cmath>

#include "models/decoder.h"
#include "models/projection.h"

namespace nybble {
namespace {

class SelfAttention : public Block {
 public:
  SelfAttention(Workspace& workspace, Projection qkv, const AttentionSlot& attention, Projection output)
      : qkv_(std::move(qkv)), attention_(attention), output_(std::move(output)) {
    const AttentionProblem& shape = attention.layer.problem;
    mixed_columns_ = shape.heads * shape.head_dim;
    qkv_columns_ = mixed_columns_ + 2 * shape.kv_heads * shape.head_dim;
    workspace.reserve(Workspace::kProjected, qkv_columns_);
    workspace.reserve(Workspace::kMixed, mixed_columns_);
  }

  void apply(Backend& /*backend*/, const Workspace& workspace, const Matrix& residual, int rows) const override {
    const Matrix qkv = workspace.matrix(Workspace::kProjected, qkv_columns_);
    const Matrix mixed = workspace.matrix(Workspace::kMixed, mixed_columns_);
    qkv_.apply(residual, qkv, rows);
    attention_.kernel->apply(qkv, mixed);
    output_.apply(mixed, residual, rows);
  }

 private:
  Projection qkv_;
  const AttentionSlot& attention_;
  Projection output_;
  int qkv_columns_;
  int mixed_columns_;
};

}  // namespace

void Decoder::add_self_attention(int layer, const AttentionStyle& style) {
  const std::string name = name_in(layer, "self_attn");
  const int hidden = model_->hidden_size;
  const int queries = heads_.heads * heads_.head_dim;
  const int keys = heads_.kv_heads * heads_.head_dim;

  Projection qkv(
      *model_, checkpoint_,
      {{name + ".q_proj", queries, hidden}, {name + ".k_proj", keys, hidden}, {name + ".v_proj", keys, hidden}},
      style.qkv_bias, Epilogue::kStore, read_norm(checkpoint_, name_in(layer, "input_layernorm"), hidden, epsilon_));
  Projection output(*model_, checkpoint_, {{name + ".o_proj", hidden, queries}}, style.output_bias,
                    Epilogue::kAccumulate);

  AttentionLayer attention{heads_, 1 / std::sqrt(static_cast<float>(heads_.head_dim)), rope_};
  attention.problem.window = style.window;
  attention.kv_kind = model_->kv_kind(style.window);
  if (style.head_norms) {
    attention.query_norm = read_norm(checkpoint_, name + ".q_norm", heads_.head_dim, epsilon_);
    attention.key_norm = read_norm(checkpoint_, name + ".k_norm", heads_.head_dim, epsilon_);
  }
  const AttentionSlot& slot = model_->attentions.emplace_back(AttentionSlot{name, std::move(attention)});
  model_->blocks.push_back(std::make_unique<SelfAttention>(model_->workspace, std::move(qkv), slot, std::move(output)));
}

}  // namespace nybble
