#include "layers/encoder.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/config.h"
#include "formats/derived_weights.h"
#include "ops/add/add.h"
#include "ops/add_positions/add_positions.h"
#include "ops/affine/affine.h"
#include "ops/backend.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/gate/gate.h"
#include "ops/layer_norm/layer_norm.h"
#include "ops/merge_rows/merge_rows.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble {

BlockNames clip_block_names() {
  return {"layer_norm1",        {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          "self_attn.out_proj", "layer_norm2",
          {"mlp.fc1"},          "mlp.fc2"};
}

GeluOp::Form read_gelu_form(const Setting& activation, GeluOp::Form fallback) {
  if (!activation) return fallback;
  return is_one_of(activation, {"gelu_pytorch_tanh", "gelu_new"}, {"gelu"}) ? GeluOp::Form::kTanh : GeluOp::Form::kErf;
}

Encoder::Encoder(const Blueprint& blueprint, std::shared_ptr<const Processor> processor, int rows_a_token,
                 EncoderStyle style)
    : blueprint_(blueprint), checkpoint_(blueprint.checkpoint), style_(std::move(style)) {
  if (style_.width % style_.heads != 0) fail("{} heads do not divide the width of {}", style_.heads, style_.width);
  program().architecture = fmt::format("{} encoder", to_string(processor->modality));
  program().kv_kind(0);
  layout().processor = std::move(processor);
  layout().rows_a_token = rows_a_token;
  residual_ = program().add_value("residual", ValueType::kFloat32, style_.width);
}

std::string Encoder::find_tower(const Blueprint& blueprint, const std::string& module) {
  blueprint.checkpoint.excuse_skips_in(module);
  return blueprint.towers->modules.emplace_back(
      blueprint.checkpoint.first_stored({module, "model." + module, "thinker." + module, "thinker.model." + module}));
}

// Gemma 3's configs may leave it out.
int Encoder::text_width() const { return read_size(text_config(checkpoint_.config())["hidden_size"], 2304); }

View Encoder::value(const std::string& name, ValueType type, int columns, const View& like) {
  return program().add_value({name, type, columns, 1, program().value_of(like).of_outputs});
}

Part Encoder::read(const std::string& module, int outputs, int inputs, bool biased) {
  ModuleWeights weights = checkpoint_.of_encoder({module, outputs, inputs});
  Part part{module, std::move(weights.scheme), {std::move(weights.source)}};
  if (biased) part.values.bias = checkpoint_.vector(module + ".bias", outputs, 0);
  return part;
}

Part Encoder::part_of(const std::string& module, int outputs, std::vector<float> weights, std::vector<float> bias) {
  const auto holds_all = [&](Element type) {
    return std::ranges::all_of(weights, [&](float weight) { return decode(type, encode(type, weight)) == weight; });
  };
  const Element type =
      holds_all(Element::kBF16) ? Element::kBF16 : (holds_all(Element::kF16) ? Element::kF16 : Element::kF32);
  const size_t inputs = weights.size() / outputs;
  const auto source = std::make_shared<ComputedWeights>(
      type, outputs, inputs, [inputs, all = std::move(weights)](Range rows, float* values) {
        std::copy_n(all.data() + rows.begin * inputs, rows.size() * inputs, values);
      });
  return {module, {source->format()}, {source, std::move(bias)}};
}

View Encoder::input(int columns) { return layout().rows = program().add_value("input", ValueType::kFloat32, columns); }

void Encoder::embed(Part part, const View& input) { project_into({std::move(part)}, input, residual_); }

// The stored kernel is [colour][frame][pixel], and a row is [frame][pixel][colour].
void Encoder::embed_patches(const std::string& module, const ImageProcessor& processor, int patch, int frames,
                            bool biased) {
  const int area = patch * patch;
  const int size = 3 * frames * area;
  const std::vector<float> stored =
      checkpoint_.array(module + ".weight", {style_.width, 3, frames, patch, patch}, 0x1p-6F);
  std::vector<float> weights(stored.size());
  for (size_t i = 0; i < stored.size(); ++i)
    weights[i / size * size + i % (size / 3) * 3 + i % size / (size / 3)] = stored[i];

  const View pixels = input(3 * area);
  const View copies = value("patches", ValueType::kActivation, size, pixels);
  for (int frame = 0; frame < frames; ++frame) {
    program().add(AffineOp({processor.scales.begin(), processor.scales.end()},
                           {processor.offsets.begin(), processor.offsets.end()}),
                  {pixels}, copies.slice({3 * area * frame, 3 * area * (frame + 1)}), module);
  }
  embed(part_of(module, style_.width, std::move(weights),
                biased ? checkpoint_.vector(module + ".bias", style_.width, 0) : std::vector<float>{}),
        copies);
}

void Encoder::add_positions(const std::string& module, std::vector<float> table, int height, int width, bool bicubic) {
  if (layout().places.value < 0) layout().places = program().add_value("places", ValueType::kFloat32, 2);
  program().add(AddPositionsOp(std::move(table), height, width, bicubic), {layout().places}, residual_, module);
}

View Encoder::project(std::vector<Part> parts, const View& input, ValueType type) {
  int outputs = 0;
  for (const Part& part : parts) outputs += part.outputs();
  const View output = value(parts.front().module, type, outputs, input);
  return project_into(std::move(parts), input, output);
}

View Encoder::project_into(std::vector<Part> parts, const View& input, const View& output) {
  const std::string module = parts.front().module;
  return program().add(GemmOp(std::move(parts)), {input}, output, module);
}

View Encoder::qkv_value(const std::string& name, int kv_heads, int head_dim) {
  if (heads_axis_ < 0) heads_axis_ = program().add_axis({ShardAxis::Kind::kHeads, style_.heads, kv_heads});
  return program().add_sharded(
      name, heads_axis_, {{Run::Per::kUnit, head_dim}, {Run::Per::kGroup, head_dim}, {Run::Per::kGroup, head_dim}});
}

View Encoder::mlp_value(const std::string& name, int layers) {
  return program().add_sharded(name, program().add_axis({ShardAxis::Kind::kChannels, style_.mlp_width}),
                               std::vector<Run>(layers, {Run::Per::kUnit, 1}));
}

View Encoder::gated(const std::string& module, const View& both, const Gating& gating) {
  const View output = program().add_sharded("gated", program().value_of(both).axis, {{Run::Per::kUnit, 1}});
  return program().add(GateOp(gating), {both}, output, module);
}

View Encoder::narrowed(const View& input) {
  const std::string name = program().value_of(input).name;
  return program().add(CopyOp(), {input}, value(name, ValueType::kActivation, input.size(), input), name);
}

View Encoder::normed_by(RmsNorm norm, const View& input, const std::string& module) {
  return program().add(RmsNormOp(std::move(norm)), {input}, value(module, ValueType::kActivation, input.size(), input),
                       module);
}

View Encoder::add_layer_norm(const View& input, const View& output, const std::string& module, float epsilon) {
  return program().add(LayerNormOp(checkpoint_.vector(module + ".weight", input.size(), 1),
                                   checkpoint_.vector(module + ".bias", input.size(), 0), epsilon),
                       {input}, output, module);
}

View Encoder::normed(const View& input, const std::string& module, std::optional<float> epsilon) {
  const float own = epsilon.value_or(style_.epsilon);
  if (style_.rms_norms) return normed_by({checkpoint_.vector(module + ".weight", input.size(), 1), own}, input, module);
  return add_layer_norm(input, value(module, ValueType::kActivation, input.size(), input), module, own);
}

void Encoder::norm_residual(const std::string& module) { add_layer_norm(residual_, residual_, module, style_.epsilon); }

View Encoder::attend(const std::string& module, const View& qkv, int head_dim, float score_scale, bool has_windows) {
  const int kv_heads = (qkv.size() / head_dim - style_.heads) / 2;
  AttentionOp attention({{.heads = style_.heads, .kv_heads = kv_heads, .head_dim = head_dim, .both_ways = true},
                         score_scale,
                         style_.rope});
  attention.shares_with = attention_;
  if (attention_.empty()) attention_ = module;
  layout().has_windows.push_back(has_windows);
  return program().add(std::move(attention), {qkv},
                       program().add_sharded("heads", heads_axis_, {{Run::Per::kUnit, head_dim}}), module);
}

View Encoder::gelu(const View& values, GeluOp::Form form) {
  return program().add(GeluOp(form), {values}, values, program().value_of(values).name);
}

void Encoder::add_block(const std::string& name, const BlockNames& names, bool has_windows) {
  const int width = style_.width;
  const auto in_block = [&](const std::string& module) { return name + "." + module; };
  const auto add_term = [&](const std::string& module, const View& input) {
    const View term = project({read(in_block(module), width, input.size())}, input, ValueType::kFloat32);
    program().add(AddOp(), {term}, residual_, in_block(module));
  };
  std::vector<Part> qkv;
  qkv.reserve(names.qkv.size());
  for (const std::string& module : names.qkv)
    qkv.push_back(
        read(in_block(module), names.qkv.size() == 1 ? 3 * width : width, width, qkv.size() != 1 || style_.key_bias));
  if (style_.interleaved_rope) {
    const Part all = qkv.front();
    qkv = {with_pairs_apart(all.with_rows({0, 2 * width}), style_.head_dim()), all.with_rows({2 * width, 3 * width})};
  }
  const View projected = qkv_value(in_block(names.qkv.front()), style_.heads, style_.head_dim());
  project_into(std::move(qkv), normed(residual_, in_block(names.attention_norm)), projected);
  add_term(names.output, attend(name, projected, style_.head_dim(),
                                1 / std::sqrt(static_cast<float>(style_.head_dim())), has_windows));

  std::vector<Part> up;
  up.reserve(names.up.size());
  for (const std::string& module : names.up) up.push_back(read(in_block(module), style_.mlp_width, width));
  const View inner = mlp_value(in_block(names.up.front()), static_cast<int>(up.size()));
  project_into(std::move(up), normed(residual_, in_block(names.mlp_norm)), inner);
  add_term(names.down, names.up.size() == 1 ? gelu(inner, style_.activation) : gated(name, inner, {}));
}

View Encoder::merged(const View& input) {
  const int count = layout().rows_a_token;
  const Value like = program().value_of(input);
  return program().add(MergeRowsOp(count), {input},
                       program().add_value({"merged", like.type, count * input.size(), 1, true}), like.name);
}

View Encoder::pooled(const View& input) {
  return program().add(MergeRowsOp(layout().rows_a_token), {input},
                       program().add_value({"pooled", ValueType::kFloat32, input.size(), 1, true}), "pooling");
}

// All outputs are one value, which stands where a language model has its logits.
void Encoder::write_output(Part part, const View& input, int index, int count) {
  const int stride = round_up(text_width(), kRowAlignment);
  if (layout().outputs.empty()) {
    const View all = program().main.logits =
        program().add_value({"outputs", ValueType::kFloat32, count * stride, 1, true});
    for (int i = 0; i < count; ++i) layout().outputs.push_back(all.slice({i * stride, i * stride + text_width()}));
  }
  project_into({std::move(part)}, input, layout().outputs[index]);
}

void Encoder::write_output_by_mlp(const std::string& first, const std::string& second, const View& input, int width,
                                  int index, int count) {
  const View inner = gelu(project({read(first, width, input.size())}, input));
  write_output(read(second, text_width(), width), inner, index, count);
}

void Encoder::finish() {
  program().layers = static_cast<int>(layout().has_windows.size());
  blueprint_.towers->encoders.push_back(std::move(own_));
}

}  // namespace nybble
