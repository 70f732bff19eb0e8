// DeepSeek's multi-head latent attention (MLA), in its absorbed form. A token caches [rotary key | latent], which all
// heads share. The matrix that would expand the latent to each head's key and value is folded into that head's query
// and output, by two batched GEMMs. The spare run that those need is where the key stands, as attention wants it.

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "checkpoint/config.h"
#include "formats/derived_weights.h"
#include "layers/decoder.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/expanded_mla.h"
#include "ops/rotary/rotary.h"
#include "ops/sparse_mla/sparse_mla.h"

namespace nybble {
namespace {

struct MlaShape {
  int heads = 0;
  int query_rank = 0;  // 0 if queries are made in one GEMM
  int latent = 0;
  int plain = 0;  // channels of a query that are not rotated
  int rotary = 0;
  int value = 0;
  bool interleaved = true;

  int cached() const { return rotary + latent; }
  // The stored channel that goes to this one, since attention pairs channels half a width apart.
  int rotary_source(int channel) const {
    return interleaved ? channel % (rotary / 2) * 2 + channel / (rotary / 2) : channel;
  }
};

// Rows of every slice must stay aligned.
int read_width(const Setting& setting) {
  const int width = read_size(setting, 0, 1 << 16);
  if (width % 8 != 0) setting.reject(fmt::format("must be a multiple of 8, not {}", width));
  return width;
}

// The narrowest floats that hold the weights exactly.
Element unpacked_type(const WeightFormat& format) {
  if (!format.has_scales()) return format.element;
  return format.is_mx() ? Element::kBF16 : Element::kF32;
}

// [plain | rotary] query to [rotary | latent] query.
Part fold_keys(const Part& expansion, const MlaShape& shape, int head) {
  const int columns = shape.plain + shape.rotary;
  const auto fill = [=, source = expansion.values.weights](Range rows, float* values) {
    const int first = head * (shape.plain + shape.value);
    WeightPanel keys;
    source->read_rows({first, first + shape.plain}, keys);
    const float outer_scale = source->outer_scale();
    for (int row = rows.begin; row < rows.end; ++row, values += columns) {
      if (row < shape.rotary) values[shape.plain + shape.rotary_source(row)] = 1;
      for (int i = 0; row >= shape.rotary && i < shape.plain; ++i)
        values[i] = keys.dequantized(i, row - shape.rotary) * outer_scale;
    }
  };
  const Element type = unpacked_type(expansion.scheme.weights);
  return {expansion.module, {{type}}, {std::make_shared<ComputedWeights>(type, shape.cached(), columns, fill)}};
}

// A weighted sum of latents to that of values.
Part fold_values(const Part& expansion, const MlaShape& shape, int head) {
  const auto fill = [=, source = expansion.values.weights](Range rows, float* values) {
    const int first = head * (shape.plain + shape.value) + shape.plain;
    WeightPanel panel;
    source->read_rows({first + rows.begin, first + rows.end}, panel);
    const float outer_scale = source->outer_scale();
    for (int row = 0; row < panel.rows; ++row) {
      for (int i = 0; i < shape.latent; ++i) *values++ = panel.dequantized(row, i) * outer_scale;
    }
  };
  const Element type = unpacked_type(expansion.scheme.weights);
  return {expansion.module, {{type}}, {std::make_shared<ComputedWeights>(type, shape.value, shape.latent, fill)}};
}

BatchedGemmOp by_head(const Part& expansion, const MlaShape& shape, Part (*fold)(const Part&, const MlaShape&, int),
                      const char* what, int first_input) {
  BatchedGemmOp op;
  for (int head = 0; head < shape.heads; ++head) op.heads.push_back(fold(expansion, shape, head));
  op.first_input = first_input;
  op.origin = fmt::format("{}: {} by head", to_string(expansion.scheme), what);
  return op;
}

// The cache holds the latent as the expansion would have seen it. A GEMM's prologue is what transforms and rounds.
GemmOp transform_and_round(const Part& expansion) {
  Part identity{expansion.module, expansion.scheme, {std::make_shared<IdentityWeights>(expansion.inputs(), false)}};
  identity.scheme.weights = identity.values.weights->format();
  GemmOp op({std::move(identity)}, GemmRole::kFolded);
  op.origin = to_string(expansion.scheme) + ": its input, for the cache";
  return op;
}

}  // namespace

void Decoder::add_sparse_attention(const std::string& name, const AttentionLayer& attention, const View& absorbed,
                                   const View& output) {
  const int width = attention.problem.head_dim;
  if (attention.problem.fp8) fail("{}: sparse MLA has no FP8 cache; leave out --kv-cache-dtype", name);
  if (width > SparseMlaOp::kMaxHeadDim) {
    config()["kv_lora_rank"].reject(
        fmt::format("and qk_rope_head_dim may have at most {} channels in sparse MLA", SparseMlaOp::kMaxHeadDim));
  }
  if (!attention.rope.frequencies.empty()) program_.add(RotaryOp(attention.rope, width), {}, absorbed, name);
  program_.add(SparseMlaOp(width, attention.score_scale, attention.kv_kind),
               {program_.runs_of(absorbed, {0, 1}), chosen_tokens_, program_.runs_of(absorbed, {1, 2})}, output, name);
}

void Decoder::add_mla(int layer, Indexer indexer) {
  MlaShape shape{.heads = read_size(config()["num_attention_heads"], 0, kMaxExperts - 1),
                 .query_rank = config()["q_lora_rank"] ? read_width(config()["q_lora_rank"]) : 0,
                 .latent = read_width(config()["kv_lora_rank"]),
                 .plain = read_width(config()["qk_nope_head_dim"]),
                 .rotary = style_.without_rope ? 0 : read_width(config()["qk_rope_head_dim"]),
                 .value = read_width(config()["v_head_dim"]),
                 .interleaved = indexer != Indexer::kNone || is_not_turned_off(config(), "rope_interleave")};
  if (2 * std::ssize(rope_.rope.frequencies) != shape.rotary)
    config()["qk_rope_head_dim"].reject("channels all rotate in MLA, so partial_rotary_factor must be 1");
  const std::string name = name_in(layer, "self_attn");
  const int hidden = stack_->hidden_size;
  const bool biased = config()["attention_bias"].value_or(false);
  const bool ranked = shape.query_rank > 0;
  const View input = start_layer(layer);
  // transformers gives these two norms an epsilon of their own, but for the model without RoPE.
  const auto inner_norm = [&](const char* module, const View& from, std::optional<View> to = std::nullopt) {
    const View output = to ? *to : program_.add_value(module, ValueType::kActivation, from.size());
    add_norm(name + module, {read_norm(name + module, from.size()).weight, style_.without_rope ? epsilon_ : 1e-6F},
             from, output);
    return output;
  };

  std::vector<Part> compress;
  if (ranked) compress.push_back(read_part({name + ".q_a_proj", shape.query_rank, hidden}, biased));
  std::vector<int> key_rows(shape.cached());
  std::iota(key_rows.begin(), key_rows.end(), 0);
  for (int i = 0; i < shape.rotary; ++i) key_rows[shape.latent + i] = shape.latent + shape.rotary_source(i);
  compress.push_back(read_part({name + ".kv_a_proj_with_mqa", shape.cached(), hidden}, biased).select(key_rows));
  const Part queries = read_part({name + (ranked ? ".q_b_proj" : ".q_proj"), shape.heads * (shape.plain + shape.rotary),
                                  ranked ? shape.query_rank : hidden},
                                 false);
  const Part expansion =
      read_part({name + ".kv_b_proj", shape.heads * (shape.plain + shape.value), shape.latent}, false);
  AttentionLayer attention{
      .problem = {.heads = shape.heads, .kv_heads = 1, .head_dim = shape.cached(), .latent = true},
      .score_scale = rope_.score_factor / std::sqrt(static_cast<float>(shape.plain + shape.rotary)),
      .rope = rope_.rope,
      .kv_kind = program_.kv_kind(0)};
  read_kv_format(name, attention);

  const int axis = program_.add_axis({ShardAxis::Kind::kHeads, shape.heads, 1});
  const auto by_heads = [&](const char* value, int columns) {
    const View view = program_.add_sharded(value, axis, {{Run::Per::kUnit, columns}, {Run::Per::kOnce, columns}});
    program_.value_of(view).is_dense = true;
    return view;
  };
  const auto heads_of = [&](const View& view) { return program_.runs_of(view, {0, 1}); };
  const View compressed = program_.add_value("compressed", ValueType::kFloat32, shape.query_rank + shape.cached());
  const View plain_queries = by_heads("queries", shape.plain + shape.rotary);
  const View absorbed = by_heads("queries and key", shape.cached());
  const View attended = by_heads("attended latents", shape.cached());
  const View values = by_heads("heads", shape.value);
  const View latent = compressed.slice({shape.query_rank, shape.query_rank + shape.latent});
  const View key = program_.runs_of(absorbed, {1, 2});
  const View cached_latent = key.slice({shape.rotary, key.size()});

  program_.add(GemmOp(std::move(compress)), {input}, compressed, name);
  const View query_input = ranked ? inner_norm(".q_a_layernorm", compressed.slice({0, shape.query_rank})) : input;
  const bool sparse = indexer != Indexer::kNone && (style_.without_rope || is_sparse());
  if (indexer != Indexer::kNone && indexer != Indexer::kShared) {
    if (sparse) {
      chosen_tokens_ = choose_tokens(name + ".indexer", indexer, input, query_input);
    } else {
      checkpoint_.leave_unread(name + ".indexer", "every token of so short a context is chosen");
    }
  }
  program_.add(GemmOp({queries}), {query_input}, heads_of(plain_queries), name);
  scale_queries(rope_.query_scale, heads_of(plain_queries), name);
  if (shape.rotary > 0) {
    program_.add(CopyOp(), {compressed.slice({latent.columns.end, compressed.size()})}, key.slice({0, shape.rotary}),
                 name);
  }
  if (expansion.scheme.activations || !expansion.scheme.transform.empty()) {
    program_.add(transform_and_round(expansion), {inner_norm(".kv_a_layernorm", latent)}, cached_latent, name);
  } else {
    inner_norm(".kv_a_layernorm", latent, cached_latent);
  }
  program_.add(by_head(expansion, shape, fold_keys, "keys", 0), {plain_queries}, absorbed, name);
  if (sparse) {
    add_sparse_attention(name, attention, absorbed, heads_of(attended));
  } else {
    program_.add(AttentionOp(std::move(attention)), {absorbed}, heads_of(attended), name);
  }
  program_.add(by_head(expansion, shape, fold_values, "values", shape.rotary), {attended}, values, name);
  if (!sparse) {
    program_.add(ExpandedMlaOp({shape.plain, shape.rotary, shape.value, shape.interleaved},
                               {expansion.module, {expansion.scheme.weights}, expansion.values}),
                 {heads_of(plain_queries)}, heads_of(values), name);
  }
  add_to_residual(
      project(read_output({name + ".o_proj", hidden, shape.heads * shape.value}, biased), heads_of(values)));
}

}  // namespace nybble
