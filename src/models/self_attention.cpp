#include <fmt/core.h>

#include <cmath>

#include "base/error.h"
#include "models/decoder.h"

namespace nybble {
namespace {

class SelfAttention : public Block {
 public:
  SelfAttention(Workspace& workspace, Projection qkv, const AttentionSlot& attention, Projection output)
      : qkv_(std::move(qkv)), attention_(attention), output_(std::move(output)) {
    workspace.reserve(Workspace::kProjected, shape().input_columns());
    workspace.reserve(Workspace::kMixed, shape().output_columns());
  }

  void apply(Backend& /*backend*/, const Workspace& workspace, const Matrix& residual, int rows) const override {
    const Matrix qkv = workspace.matrix(Workspace::kProjected, shape().input_columns());
    const Matrix mixed = workspace.matrix(Workspace::kMixed, shape().output_columns());
    qkv_.apply(residual, qkv, rows);
    attention_.kernel->apply(qkv, mixed);
    output_.apply(mixed, residual, rows);
  }

 private:
  const AttentionProblem& shape() const { return attention_.layer.problem; }

  Projection qkv_;
  const AttentionSlot& attention_;
  Projection output_;
};

}  // namespace

void Decoder::add_self_attention(int layer, const AttentionStyle& style) {
  const std::string name = name_in(layer, "self_attn");
  const int hidden = model_->hidden_size;
  const int queries = heads_.heads * heads_.head_dim;
  const int keys = heads_.kv_heads * heads_.head_dim;
  const RmsNorm norm = read_norm(name_in(layer, "input_layernorm"), hidden);
  std::vector<Part> parts = {read_part({name + ".q_proj", queries, hidden}, style.qkv_bias),
                             read_part({name + ".k_proj", keys, hidden}, style.qkv_bias),
                             read_part({name + ".v_proj", keys, hidden}, style.qkv_bias)};

  AttentionLayer attention{heads_, 1 / std::sqrt(static_cast<float>(heads_.head_dim)), rope_.rope};
  attention.problem.window = style.window;
  attention.problem.index = style.index;
  attention.kv_kind = model_->kv_kind(style.window);
  read_kv_format(name, attention);
  if (style.head_norms) {
    attention.query_norm = read_norm(name + ".q_norm", heads_.head_dim);
    attention.key_norm = read_norm(name + ".k_norm", heads_.head_dim);
  }
  if (style.sinks) attention.sinks = checkpoint_.vector(name + ".sinks", heads_.heads, 0);
  if (const int dim = style.index.dim; dim > 0) {
    if (dim < 2 * std::ssize(rope_.rope.frequencies)) {
      fail("{}: index heads of {} channels are narrower than RoPE's {}", name, dim, 2 * rope_.rope.frequencies.size());
    }
    const std::string index = name + (checkpoint_.stores(name + ".indexer") ? ".indexer." : ".index_");
    parts.push_back(read_part({index + "q_proj", heads_.kv_heads * dim, hidden}, false));
    parts.push_back(read_part({index + "k_proj", dim, hidden}, false));
    attention.index_query_norm = read_norm(index + "q_norm", dim);
    attention.index_key_norm = read_norm(index + "k_norm", dim);
  }

  Projection qkv(*model_, parts, {.norm = norm});
  Projection output(*model_, {read_part({name + ".o_proj", hidden, queries}, style.output_bias)},
                    {Epilogue::kAccumulate});
  const AttentionSlot& slot = model_->attentions.emplace_back(AttentionSlot{name, std::move(attention)});
  model_->blocks.push_back(std::make_unique<SelfAttention>(model_->workspace, std::move(qkv), slot, std::move(output)));
}

}  // namespace nybble
