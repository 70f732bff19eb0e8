// DeepSeek's attention, over the compressed cache. A token caches [rotary key | latent], which all heads share. The
// matrix that would expand the latent to each head's key and value is folded into that head's query and output.
//
// Those products are banks whose experts are the heads. A token has one place more than there are heads, and no expert
// for it: that is where its key stands, right after its queries, as attention wants it.

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "checkpoint/config.h"
#include "formats/derived_weights.h"
#include "models/decoder.h"

namespace nybble {
namespace {

struct LatentShape {
  int heads = 0;
  int query_rank = 0;  // 0 if queries are made in one product
  int latent = 0;
  int plain = 0;  // channels of a query that are not rotated
  int rotary = 0;
  int value = 0;
  bool interleaved = true;

  int places() const { return heads + 1; }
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
Part fold_keys(const Part& expansion, const LatentShape& shape, int head) {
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
Part fold_values(const Part& expansion, const LatentShape& shape, int head) {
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

Routing every_head(const LatentShape& shape) { return {{shape.places(), shape.places(), Scoring::kEveryExpert}}; }

Projection by_head(Model& model, const Part& expansion, const LatentShape& shape,
                   Part (*fold)(const Part&, const LatentShape&, int), const char* what) {
  std::vector<std::vector<Part>> members(shape.heads);
  for (int head = 0; head < shape.heads; ++head) members[head] = {fold(expansion, shape, head)};
  return {model,
          members,
          {.role = LinearSlot::Role::kFolded,
           .routing = every_head(shape),
           .origin = fmt::format("{}: {} by head", to_string(expansion.scheme), what)}};
}

// The cache holds the latent as the expansion would have seen it: normed, transformed and rounded.
Projection latent_preparation(Model& model, const Part& expansion, const RmsNorm& norm) {
  Part identity{expansion.module, expansion.scheme, {std::make_shared<IdentityWeights>(expansion.inputs(), false)}};
  identity.scheme.weights = identity.values.weights->format();
  return {model,
          {identity},
          {.norm = norm,
           .role = LinearSlot::Role::kFolded,
           .origin = to_string(expansion.scheme) + ": its input, for the cache"}};
}

struct LatentLayers {
  Projection compress;  // to [query rank | latent | rotary key]
  Projection queries;
  Projection prepare_latent;
  Projection absorb_keys;
  Projection expand_values;
};

// A rank's heads. Each rank makes and caches the latent for itself.
class LatentHeads {
 public:
  LatentHeads(Model& model, const LatentShape& shape, LatentLayers layers, const AttentionSlot& attention)
      : shape_(shape),
        layers_(std::move(layers)),
        attention_(attention),
        router_(model.routers.emplace_back(RouterSlot{attention.module, every_head(shape)})) {
    model.workspace.reserve(Workspace::kWide, shape.query_rank + shape.cached());
    model.workspace.reserve(Workspace::kMixed, std::max(shape.plain + shape.rotary, shape.value), shape.places());
    for (const Workspace::Use use : {Workspace::kProjected, Workspace::kSpare})
      model.workspace.reserve(use, shape.cached(), shape.places());
  }

  Matrix apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const {
    const Matrix compressed = workspace.matrix(Workspace::kWide, shape_.query_rank + shape_.cached());
    const Matrix queries = by_place(workspace, Workspace::kMixed, shape_.plain + shape_.rotary);
    const Matrix absorbed = by_place(workspace, Workspace::kProjected, shape_.cached());
    const Matrix attended = by_place(workspace, Workspace::kSpare, shape_.cached());
    const Matrix values = by_place(workspace, Workspace::kMixed, shape_.value);
    const Matrix qk = by_token(absorbed, shape_.places());
    const Matrix key = qk.slice({shape_.heads * shape_.cached(), qk.columns});
    const Range latent = {shape_.query_rank, shape_.query_rank + shape_.latent};

    router_.kernel->route({}, rows);
    layers_.compress.apply(residual, compressed, rows);
    layers_.queries.apply(shape_.query_rank > 0 ? compressed.slice({0, shape_.query_rank}) : residual,
                          by_token(queries, shape_.heads), rows);
    backend.copy(compressed.slice({latent.end, compressed.columns}), key.slice({0, shape_.rotary}), rows, {});
    layers_.prepare_latent.apply(compressed.slice(latent), key.slice({shape_.rotary, key.columns}), rows);
    layers_.absorb_keys.apply(queries, absorbed, rows);
    attention_.kernel->apply(qk, by_token(attended, shape_.heads));
    layers_.expand_values.apply(attended.slice({shape_.rotary, attended.columns}), values, rows);
    return by_token(values, shape_.heads);
  }

 private:
  // With no gaps, so that a token's places are also one row.
  static Matrix by_place(const Workspace& workspace, Workspace::Use use, int columns) {
    Matrix matrix = workspace.matrix(use, columns);
    matrix.stride = columns;
    return matrix;
  }
  Matrix by_token(const Matrix& matrix, int places) const {
    return {matrix.data, matrix.type, places * matrix.columns, shape_.places() * matrix.columns};
  }

  LatentShape shape_;
  LatentLayers layers_;
  const AttentionSlot& attention_;
  const RouterSlot& router_;
};

class LatentAttention : public Block {
 public:
  LatentAttention(std::optional<LatentHeads> heads, BlockOutput output)
      : heads_(std::move(heads)), output_(std::move(output)) {}

  void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const override {
    output_.apply(backend, workspace, heads_ ? heads_->apply(backend, workspace, residual, rows) : Matrix{}, residual,
                  rows);
  }

 private:
  std::optional<LatentHeads> heads_;
  BlockOutput output_;
};

}  // namespace

void Decoder::add_latent_attention(int layer) {
  LatentShape shape{.heads = read_size(config()["num_attention_heads"], 0, kMostExperts - 1),
                    .query_rank = config()["q_lora_rank"] ? read_width(config()["q_lora_rank"]) : 0,
                    .latent = read_width(config()["kv_lora_rank"]),
                    .plain = read_width(config()["qk_nope_head_dim"]),
                    .rotary = read_width(config()["qk_rope_head_dim"]),
                    .value = read_width(config()["v_head_dim"]),
                    .interleaved = is_not_turned_off(config(), "rope_interleave")};
  if (2 * std::ssize(rope_.rope.frequencies) != shape.rotary)
    config()["qk_rope_head_dim"].reject("channels all rotate in latent attention, so partial_rotary_factor must be 1");
  const std::string name = name_in(layer, "self_attn");
  const int hidden = stack_->hidden_size;
  const bool biased = config()["attention_bias"].value_or(false);
  const bool ranked = shape.query_rank > 0;
  const RmsNorm norm = read_norm(name_in(layer, "input_layernorm"), hidden);
  // transformers gives these two norms an epsilon of their own.
  const auto inner_norm = [&](const char* module, int size) {
    return RmsNorm{read_norm(name + module, size).weight, 1e-6F};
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
  const RmsNorm query_norm = ranked ? inner_norm(".q_a_layernorm", shape.query_rank) : norm;
  const RmsNorm latent_norm = inner_norm(".kv_a_layernorm", shape.latent);
  const Part output = read_part({name + ".o_proj", hidden, shape.heads * shape.value}, biased);

  const Range own = share_heads(model_.placement.rank, shape.heads, 1, output).heads;
  shape.heads = own.size();
  AttentionLayer attention{
      .problem = {.heads = shape.heads, .kv_heads = 1, .head_dim = shape.cached(), .latent = true},
      .score_scale = rope_.score_factor / std::sqrt(static_cast<float>(shape.plain + shape.rotary)),
      .rope = rope_.rope,
      .kv_kind = model_.kv_kind(0)};
  read_kv_format(name, attention);
  std::optional<LatentHeads> heads;
  if (shape.heads > 0) {
    const Part own_expansion = expansion.with_rows(scaled(own, shape.plain + shape.value));
    LatentLayers layers{{model_, compress, {.norm = norm}},
                        {model_, {queries.with_rows(scaled(own, shape.plain + shape.rotary))}, {.norm = query_norm}},
                        latent_preparation(model_, expansion, latent_norm),
                        by_head(model_, own_expansion, shape, fold_keys, "keys"),
                        by_head(model_, own_expansion, shape, fold_values, "values")};
    heads.emplace(model_, shape, std::move(layers), model_.attentions.emplace_back(AttentionSlot{name, attention}));
  }
  stack_->blocks.push_back(
      std::make_unique<LatentAttention>(std::move(heads), BlockOutput(model_, output, scaled(own, shape.value))));
}

}  // namespace nybble
