#include "layers/gemma4_encoder.h"

#include <cmath>

#include "checkpoint/config.h"
#include "layers/gemma_blocks.h"
#include "ops/affine/affine.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble {
namespace {

// RoPE turns each half of a head within itself, and our kernels turn one half with the other. Scores do not change if
// the two middle quarters of q and k swap places.
std::vector<int> with_middle_quarters_swapped(int channels, int head_dim) {
  const int quarter = head_dim / 4;
  std::vector<int> order(channels);
  for (int i = 0; i < channels; ++i) order[i] = i + std::array{0, quarter, -quarter, 0}[i % head_dim / quarter];
  return order;
}

}  // namespace

Gemma4EncoderBlocks::Gemma4EncoderBlocks(Checkpoint& checkpoint, Encoder& encoder, const Setting& config, int head_dim)
    : checkpoint_(checkpoint),
      encoder_(encoder),
      gating_(read_gelu(config)),
      clips_(config["use_clipped_linears"].value_or(false)),
      head_dim_(head_dim),
      kv_heads_(read_size(config["num_key_value_heads"], 12, 4096)) {
  if (encoder.style().heads % kv_heads_ != 0) config["num_key_value_heads"].reject("must divide num_attention_heads");
}

void Gemma4EncoderBlocks::add(const std::string& name) {
  const int queries = encoder_.style().heads * head_dim_;
  const int keys = kv_heads_ * head_dim_;
  const std::string attention = name + ".self_attn";
  std::vector<Part> parts = {read(attention + ".q_proj", queries), read(attention + ".k_proj", keys),
                             read(attention + ".v_proj", keys)};
  for (int i = 0; i < 2; ++i) parts[i] = parts[i].select(with_middle_quarters_swapped(parts[i].outputs(), head_dim_));
  const View qkv = project(parts, encoder_.normed(encoder_.residual(), name + ".input_layernorm"),
                           encoder_.qkv_value(attention, kv_heads_, head_dim_));
  norm_heads(attention + ".q_norm", qkv.slice({0, queries}), true);
  norm_heads(attention + ".k_norm", qkv.slice({queries, queries + keys}), true);
  norm_heads(attention + ".v_norm", qkv.slice({queries + keys, qkv.size()}), false);
  add_normed(attention + ".o_proj", encoder_.attend(attention, qkv, head_dim_, 1, false),
             name + ".post_attention_layernorm");

  const int width = encoder_.style().mlp_width;
  const std::string mlp = name + ".mlp";
  const View both =
      project({read(mlp + ".gate_proj", width), read(mlp + ".up_proj", width)},
              encoder_.normed(encoder_.residual(), name + ".pre_feedforward_layernorm"), encoder_.mlp_value(mlp, 2));
  add_normed(mlp + ".down_proj", encoder_.gated(mlp, both, gating_), name + ".post_feedforward_layernorm");
}

Part Gemma4EncoderBlocks::read(const std::string& module, int outputs, int inputs) {
  return encoder_.read(module + ".linear", outputs, inputs > 0 ? inputs : encoder_.style().width, false);
}

View Gemma4EncoderBlocks::clip(const std::string& bounds, const View& from, const View& to) {
  return encoder_.program().add(AffineOp({1}, {0}, checkpoint_.vector(bounds + "_min", 1, -INFINITY).front(),
                                         checkpoint_.vector(bounds + "_max", 1, INFINITY).front()),
                                {from}, to, bounds.substr(0, bounds.rfind('.')));
}

View Gemma4EncoderBlocks::project(const std::vector<Part>& parts, const View& input, const View& output) {
  if (!clips_) return encoder_.project_into(parts, input, output);
  Program& program = encoder_.program();
  Range columns;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string module = parts[i].module.substr(0, parts[i].module.rfind('.'));
    const View clipped = clip(module + ".input", input, program.add_value(program.value_of(input)));
    Value product = program.value_of(output);
    product.columns = parts[i].outputs();
    if (product.axis >= 0) product.runs = {product.runs[i]};
    columns = {columns.end, columns.end + product.columns};
    clip(module + ".output", encoder_.project_into({parts[i]}, clipped, program.add_value(product)),
         output.slice(columns));
  }
  return output;
}

void Gemma4EncoderBlocks::norm_heads(const std::string& module, const View& heads, bool has_weights) {
  RmsNorm norm{std::vector<float>(head_dim_, 1), encoder_.style().epsilon};
  if (has_weights) {
    const std::vector<float> stored = checkpoint_.vector(module + ".weight", head_dim_, 1);
    std::ranges::transform(with_middle_quarters_swapped(head_dim_, head_dim_), norm.weight.begin(),
                           [&](int channel) { return stored[channel]; });
  }
  encoder_.program().add(RmsNormOp(std::move(norm)), {heads}, heads, module);
}

void Gemma4EncoderBlocks::add_normed(const std::string& module, const View& input, const std::string& norm) {
  const int width = encoder_.style().width;
  const View term =
      project({read(module, width, input.size())}, input, encoder_.value(module, ValueType::kFloat32, width, input));
  encoder_.program().add(RmsNormOp({checkpoint_.vector(norm + ".weight", width, 1), encoder_.style().epsilon}, true),
                         {term}, encoder_.residual(), norm);
}

}  // namespace nybble
