#include <fmt/core.h>

#include <cmath>

#include "base/error.h"
#include "models/decoder.h"

namespace nybble {
namespace {

// A rank's heads, if it has any.
struct Heads {
  Projection qkv;
  const AttentionSlot& attention;
  bool reads_joined;
};

class SelfAttention : public Block {
 public:
  SelfAttention(std::optional<Heads> heads, BlockOutput output)
      : heads_(std::move(heads)), output_(std::move(output)) {}

  void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const override {
    Matrix mixed;
    if (heads_) {
      const AttentionProblem& shape = heads_->attention.layer.problem;
      const Matrix qkv = workspace.matrix(Workspace::kProjected, shape.input_columns());
      mixed = workspace.matrix(Workspace::kMixed, shape.output_columns());
      heads_->qkv.apply(heads_->reads_joined ? workspace.matrix(Workspace::kJoined, 2 * residual.columns) : residual,
                        qkv, rows);
      heads_->attention.kernel->apply(qkv, mixed);
    }
    output_.apply(backend, workspace, mixed, residual, rows);
  }

 private:
  std::optional<Heads> heads_;
  BlockOutput output_;
};

// `parts` are q, k and v, and then any index queries and the index key.
void keep_share(const HeadShare& share, std::vector<Part>& parts, AttentionLayer& attention) {
  AttentionProblem& shape = attention.problem;
  parts[0] = parts[0].with_rows(scaled(share.heads, shape.head_dim));
  for (const int i : {1, 2}) parts[i] = parts[i].with_rows(scaled(share.kv_heads, shape.head_dim));
  if (shape.index.dim > 0) parts[3] = parts[3].with_rows(scaled(share.kv_heads, shape.index.dim));
  if (!attention.sinks.empty())
    attention.sinks = {attention.sinks.begin() + share.heads.begin, attention.sinks.begin() + share.heads.end};
  shape.heads = share.heads.size();
  shape.kv_heads = share.kv_heads.size();
}

}  // namespace

void Decoder::add_self_attention(int layer, const AttentionStyle& style) {
  const std::string name = name_in(layer, "self_attn");
  const int hidden = stack_->hidden_size;
  const int queries = heads_.heads * heads_.head_dim;
  const int keys = heads_.kv_heads * heads_.head_dim;
  const int inputs = style.reads_joined ? 2 * hidden : hidden;
  std::optional<RmsNorm> norm;
  if (!style.reads_joined) norm = read_norm(name_in(layer, "input_layernorm"), hidden);
  std::vector<Part> parts = {read_part({name + ".q_proj", queries, inputs}, style.qkv_bias),
                             read_part({name + ".k_proj", keys, inputs}, style.qkv_bias),
                             read_part({name + ".v_proj", keys, inputs}, style.qkv_bias)};

  AttentionLayer attention{heads_, 1 / std::sqrt(static_cast<float>(heads_.head_dim)), rope_.rope};
  attention.problem.window = style.window;
  attention.problem.index = style.index;
  attention.kv_kind = model_.kv_kind(style.window);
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
  const Part output = read_part({name + ".o_proj", hidden, queries}, style.output_bias);

  const HeadShare share = share_heads(model_.placement.rank, heads_.heads, heads_.kv_heads, output);
  std::optional<Heads> heads;
  if (share.heads.size() > 0) {
    keep_share(share, parts, attention);
    model_.workspace.reserve(Workspace::kProjected, attention.problem.input_columns());
    model_.workspace.reserve(Workspace::kMixed, attention.problem.output_columns());
    Projection qkv(model_, parts, {.norm = norm});
    const AttentionSlot& slot = model_.attentions.emplace_back(AttentionSlot{name, std::move(attention)});
    heads.emplace(Heads{std::move(qkv), slot, style.reads_joined});
  }
  stack_->blocks.push_back(std::make_unique<SelfAttention>(
      std::move(heads), BlockOutput(model_, output, scaled(share.heads, heads_.head_dim))));
}

}  // namespace nybble
