// Attention with a key and a value for each group of heads (GQA): one GEMM for q, k and v, attention, and o_proj.

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "base/error.h"
#include "layers/decoder.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/grouped_rms_norm/grouped_rms_norm.h"
#include "ops/sigmoid_gate/sigmoid_gate.h"

namespace nybble {
namespace {

// RoPE changes the length of a head only by its factor, so a weightless norm may stand before it instead.
void move_norms_before_rope(AttentionLayer& attention) {
  const float factor = std::exchange(attention.rope.factor, 1.0F);
  attention.query_norm->epsilon /= factor * factor;
  attention.key_norm = attention.query_norm;
}

}  // namespace

Part with_pairs_apart(const Part& part, int head_dim) {
  std::vector<int> rows(part.outputs());
  for (int row = 0; row < part.outputs(); ++row) {
    const int channel = row % head_dim;
    rows[row] = row - channel + channel % (head_dim / 2) * 2 + channel / (head_dim / 2);
  }
  return part.select(rows);
}

// The rows of q, k and v, and then those of the output gate, if there is one.
std::vector<Part> Decoder::read_qkv(const std::string& name, const AttentionProblem& shape, const AttentionStyle& style,
                                    int inputs) {
  const int queries = shape.heads * shape.head_dim;
  const int keys = shape.kv_heads * shape.head_dim;
  const auto read = [&](const char* module, int outputs) {
    return read_part({name + module, outputs, inputs}, style.qkv_bias);
  };
  if (style.fused_qkv) return {read(".qkv_proj", queries + 2 * keys)};
  std::vector<Part> parts = {read(".q_proj", style.gate == OutputGate::kAfterQueries ? 2 * queries : queries),
                             read(".k_proj", keys)};
  if (style.interleaved_rope) {
    if (2 * std::ssize(rope_.rope.frequencies) != shape.head_dim)
      fail("{}: all channels of a head rotate in this family, so partial_rotary_factor must be 1", name);
    for (Part& part : parts) part = with_pairs_apart(part, shape.head_dim);
  }
  if (!style.values_of_keys) parts.push_back(read(".v_proj", keys));
  if (style.gate == OutputGate::kAfterQueries) {
    const std::vector<Part> halves = parts.front().deinterleave({shape.head_dim, shape.head_dim});
    parts.front() = halves.front();
    parts.push_back(halves.back());
  } else if (style.gate == OutputGate::kApart) {
    parts.push_back(read_part({name + ".gate_proj", queries, inputs}, false));
  }
  return parts;
}

void Decoder::scale_queries(const QueryScale& scale, const View& queries, const std::string& name) {
  if (scale.beta != 0) program_.add(QueryScaleOp(scale), {queries}, queries, name);
}

void Decoder::add_joint_norms(const std::string& name, const AttentionProblem& shape, const View& queries_and_keys) {
  const int queries = shape.heads * shape.head_dim;
  const int keys = shape.kv_heads * shape.head_dim;
  std::vector<float> weights = read_norm(name + ".q_norm", queries).weight;
  const std::vector<float> of_keys = read_norm(name + ".k_norm", keys).weight;
  weights.insert(weights.end(), of_keys.begin(), of_keys.end());
  program_.add(GroupedRmsNormOp({{queries}, {keys, shape.heads / shape.kv_heads}}, std::move(weights), epsilon_),
               {queries_and_keys}, queries_and_keys, name);
}

View Decoder::attention(int layer, const AttentionStyle& style, const View& input) {
  using enum Run::Per;
  const std::string name = name_in(layer, style_.names.attention);
  const int hidden = stack_->hidden_size;
  AttentionProblem shape = heads_;
  if (style.head_dim > 0) shape.head_dim = style.head_dim;
  if (style.kv_heads > 0) shape.kv_heads = style.kv_heads;
  const bool is_gated = style.gate != OutputGate::kNone;
  std::vector<Part> parts = read_qkv(name, shape, style, input.size());
  std::vector<Run> runs = {{kUnit, shape.head_dim}, {kGroup, shape.head_dim}, {kGroup, shape.head_dim}};

  AttentionLayer attention{shape, style.score_scale.value_or(1 / std::sqrt(static_cast<float>(shape.head_dim))),
                           style.rope.value_or(rope_.rope)};
  attention.problem.window = style.window;
  attention.problem.chunked = style.chunked;
  attention.problem.index = style.index;
  attention.problem.both_ways =
      towers_ != nullptr && (style.window > 0 ? towers_->opens_windows : towers_->opens_full_attention);
  attention.kv_kind = program_.kv_kind(style.window);
  read_kv_format(name, attention);
  if (style.head_norms) {
    attention.query_norm = read_norm(name + ".q_norm", shape.head_dim);
    attention.key_norm = read_norm(name + ".k_norm", shape.head_dim);
  } else if (style.weightless_norms) {
    attention.query_norm = attention.key_norm = {std::vector<float>(shape.head_dim, 1), epsilon_};
    if (style.interleaved_rope) move_norms_before_rope(attention);
  }
  if (style.sinks) attention.sinks = checkpoint_.vector(name + ".sinks", shape.heads, 0);
  if (const int dim = style.index.dim; dim > 0) {
    if (dim < 2 * std::ssize(rope_.rope.frequencies)) {
      fail("{}: index heads of {} channels are narrower than RoPE's {}", name, dim, 2 * rope_.rope.frequencies.size());
    }
    const std::string index = name + (checkpoint_.stores(name + ".indexer") ? ".indexer." : ".index_");
    parts.insert(parts.end() - (is_gated ? 1 : 0), {read_part({index + "q_proj", shape.kv_heads * dim, hidden}, false),
                                                    read_part({index + "k_proj", dim, hidden}, false)});
    runs.insert(runs.end(), {{kGroup, dim}, {kOnce, dim}});
    attention.index_query_norm = read_norm(index + "q_norm", dim);
    attention.index_key_norm = read_norm(index + "k_norm", dim);
  }

  const Range attended = {0, static_cast<int>(runs.size())};
  if (is_gated) runs.push_back(runs.front());

  const int axis = program_.add_axis({ShardAxis::Kind::kHeads, shape.heads, shape.kv_heads});
  const View qkv = program_.add_sharded("qkv", axis, runs);
  program_.add(GemmOp(std::move(parts)), {input}, style.values_of_keys ? program_.runs_of(qkv, {0, 2}) : qkv, name);
  if (style.joint_norms) add_joint_norms(name, shape, program_.runs_of(qkv, {0, 2}));
  scale_queries(style.query_scale.value_or(rope_.query_scale), program_.runs_of(qkv, {0, 1}), name);
  if (style.value_norm) {
    const View values = program_.runs_of(qkv, {2, 3});
    add_norm(name + ".v_norm", {std::vector<float>(shape.head_dim, 1), epsilon_},
             style.values_of_keys ? program_.runs_of(qkv, {1, 2}) : values, values);
  }
  if (style.lends_to != nullptr) *style.lends_to = lend_kv(name, qkv, attention);
  const View heads = program_.add_sharded("heads", axis, {{kUnit, shape.head_dim}});
  if (style.chosen_tokens) {
    attend_to_chosen(name, attention, *style.chosen_tokens, qkv, heads);
  } else {
    program_.add(AttentionOp(std::move(attention)), {program_.runs_of(qkv, attended)}, heads, name);
  }
  if (is_gated)
    program_.add(SigmoidGateOp(), {heads, program_.runs_of(qkv, {attended.end, attended.end + 1})}, heads, name);
  return project(read_output({name + ".o_proj", hidden, heads.size()}, style.output_bias), heads);
}

// Each layer that runs on this one's kernel has a query norm of its own, so that is taken out of the kernel.
SharedKv Decoder::lend_kv(const std::string& module, const View& qkv, AttentionLayer& attention) {
  const View queries = program_.runs_of(qkv, {0, 1});
  if (auto norm = std::exchange(attention.query_norm, std::nullopt))
    add_norm(module + ".q_norm", std::move(*norm), queries, queries);
  const Run heads = {Run::Per::kGroup, attention.problem.head_dim};
  const View kept = program_.add_sharded("shared keys and values", program_.value_of(qkv).axis, {heads, heads});
  return {module, attention, program_.add(CopyOp(), {program_.runs_of(qkv, {1, 3})}, kept, module)};
}

// The other layer's kernel runs again, with these queries. It writes the step's keys and values into its cache a second
// time, which changes nothing there, and so no back end need know that a cache is shared.
View Decoder::attention_over(const SharedKv& shared, int layer, const AttentionStyle& style, const View& input) {
  using enum Run::Per;
  const std::string name = name_in(layer, style_.names.attention);
  for (const char* unused : {".k_proj", ".v_proj", ".k_norm"})
    checkpoint_.leave_unread(name + unused, "their layers share the KV of earlier ones");
  const int size = shared.attention.problem.head_dim;
  const int axis = program_.value_of(shared.keys_and_values).axis;
  const View qkv = program_.add_sharded("qkv", axis, {{kUnit, size}, {kGroup, size}, {kGroup, size}});
  const View queries = program_.runs_of(qkv, {0, 1});
  program_.add(GemmOp({read_part({name + ".q_proj", queries.size(), input.size()}, style.qkv_bias)}), {input}, queries,
               name);
  if (style.head_norms) add_norm(name + ".q_norm", read_norm(name + ".q_norm", size), queries, queries);
  program_.add(CopyOp(), {shared.keys_and_values}, program_.runs_of(qkv, {1, 3}), name);
  AttentionOp attention(shared.attention);
  attention.shares_with = shared.module;
  const View heads =
      program_.add(std::move(attention), {qkv}, program_.add_sharded("heads", axis, {{kUnit, size}}), name);
  return project(read_output({name + ".o_proj", stack_->hidden_size, queries.size()}, style.output_bias), heads);
}

}  // namespace nybble
