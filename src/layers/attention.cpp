// Attention with a key and a value for each group of heads (GQA): one GEMM for q, k and v, attention, and o_proj.

#include <fmt/core.h>

#include <cmath>

#include "base/error.h"
#include "layers/decoder.h"
#include "ops/device_ops.h"
#include "ops/sigmoid_gate/sigmoid_gate.h"

namespace nybble {

View Decoder::attention(int layer, const AttentionStyle& style, const View& input) {
  using enum Run::Per;
  const std::string name = name_in(layer, "self_attn");
  const int hidden = stack_->hidden_size;
  const int queries = heads_.heads * heads_.head_dim;
  const int keys = heads_.kv_heads * heads_.head_dim;
  const int inputs = input.size();
  std::vector<Part> parts = {read_part({name + ".q_proj", style.gated ? 2 * queries : queries, inputs}, style.qkv_bias),
                             read_part({name + ".k_proj", keys, inputs}, style.qkv_bias),
                             read_part({name + ".v_proj", keys, inputs}, style.qkv_bias)};
  std::vector<Run> runs = {{kUnit, heads_.head_dim}, {kGroup, heads_.head_dim}, {kGroup, heads_.head_dim}};

  AttentionLayer attention{heads_, 1 / std::sqrt(static_cast<float>(heads_.head_dim)), rope_.rope};
  attention.problem.window = style.window;
  attention.problem.index = style.index;
  attention.kv_kind = program_.kv_kind(style.window);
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
    runs.insert(runs.end(), {{kGroup, dim}, {kOnce, dim}});
    attention.index_query_norm = read_norm(index + "q_norm", dim);
    attention.index_key_norm = read_norm(index + "k_norm", dim);
  }

  const Range attended = {0, static_cast<int>(runs.size())};
  if (style.gated) {
    const std::vector<Part> halves = parts.front().deinterleave({heads_.head_dim, heads_.head_dim});
    parts.front() = halves.front();
    parts.push_back(halves.back());
    runs.push_back(runs.front());
  }

  const int axis = program_.add_axis({ShardAxis::Kind::kHeads, heads_.heads, heads_.kv_heads});
  const View qkv = program_.add(GemmOp(std::move(parts)), {input}, program_.add_sharded("qkv", axis, runs), name);
  const View heads = program_.add(AttentionOp(std::move(attention)), {program_.runs_of(qkv, attended)},
                                  program_.add_sharded("heads", axis, {{kUnit, heads_.head_dim}}), name);
  if (style.gated)
    program_.add(SigmoidGateOp(), {heads, program_.runs_of(qkv, {attended.end, attended.end + 1})}, heads, name);
  return project(read_part({name + ".o_proj", hidden, queries}, style.output_bias), heads);
}

}  // namespace nybble
