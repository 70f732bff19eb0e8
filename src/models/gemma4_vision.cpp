// Gemma 4's vision encoder: Gemma's own blocks with 2-D RoPE, a table of positions for each axis, and in the small
// models a clip on each side of every linear layer.

#include <cmath>

#include "checkpoint/config.h"
#include "layers/encoder.h"
#include "layers/gemma_blocks.h"
#include "models/towers.h"
#include "ops/affine/affine.h"
#include "ops/gate/gate.h"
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

class Gemma4Tower {
 public:
  Gemma4Tower(Checkpoint& checkpoint, Encoder& encoder, const Setting& config, int head_dim)
      : checkpoint_(checkpoint),
        encoder_(encoder),
        gating_(read_gelu(config)),
        clips_(config["use_clipped_linears"].value_or(false)),
        head_dim_(head_dim),
        kv_heads_(read_size(config["num_key_value_heads"], 12, 4096)) {
    if (encoder.style().heads % kv_heads_ != 0) config["num_key_value_heads"].reject("must divide num_attention_heads");
  }

  void add_layer(const std::string& name) {
    const int queries = encoder_.style().heads * head_dim_;
    const int keys = kv_heads_ * head_dim_;
    const std::string attention = name + ".self_attn";
    std::vector<Part> parts = {read(attention + ".q_proj", queries), read(attention + ".k_proj", keys),
                               read(attention + ".v_proj", keys)};
    for (int i = 0; i < 2; ++i) parts[i] = parts[i].select(with_middle_quarters_swapped(parts[i].outputs(), head_dim_));
    const View qkv = project(parts, encoder_.normed(encoder_.residual(), name + ".input_layernorm"));
    norm_heads(attention + ".q_norm", qkv.slice({0, queries}), true);
    norm_heads(attention + ".k_norm", qkv.slice({queries, queries + keys}), true);
    norm_heads(attention + ".v_norm", qkv.slice({queries + keys, qkv.size()}), false);
    add_normed(attention + ".o_proj", encoder_.attend(attention, qkv, head_dim_, 1, false),
               name + ".post_attention_layernorm");

    const int width = encoder_.style().mlp_width;
    const View both = project({read(name + ".mlp.gate_proj", width), read(name + ".mlp.up_proj", width)},
                              encoder_.normed(encoder_.residual(), name + ".pre_feedforward_layernorm"));
    const View gated = encoder_.value("gated", ValueType::kActivation, width, both);
    add_normed(name + ".mlp.down_proj", encoder_.program().add(GateOp(gating_), {both}, gated, name + ".mlp"),
               name + ".post_feedforward_layernorm");
  }

 private:
  Part read(const std::string& module, int outputs, int inputs = 0) {
    return encoder_.read(module + ".linear", outputs, inputs > 0 ? inputs : encoder_.style().width, false);
  }

  View project(const std::vector<Part>& parts, const View& input, ValueType type = ValueType::kActivation) {
    if (!clips_) return encoder_.project(parts, input, type);
    int columns = 0;
    for (const Part& part : parts) columns += part.outputs();
    const View all = encoder_.value(parts.front().module, type, columns, input);
    Range own;
    for (const Part& part : parts) {
      const std::string module = part.module.substr(0, part.module.rfind('.'));
      const auto clip = [&](const std::string& side, const View& from, const View& to) {
        const std::string bounds = fmt::format("{}.{}", module, side);
        return encoder_.program().add(AffineOp({1}, {0}, checkpoint_.vector(bounds + "_min", 1, -INFINITY).front(),
                                               checkpoint_.vector(bounds + "_max", 1, INFINITY).front()),
                                      {from}, to, module);
      };
      own = {own.end, own.end + part.outputs()};
      const View clipped = clip("input", input, encoder_.value("clipped", ValueType::kActivation, input.size(), input));
      clip("output", encoder_.project({part}, clipped, type), all.slice(own));
    }
    return all;
  }

  void norm_heads(const std::string& module, const View& heads, bool has_weights) {
    RmsNorm norm{std::vector<float>(head_dim_, 1), encoder_.style().epsilon};
    if (has_weights) {
      const std::vector<float> stored = checkpoint_.vector(module + ".weight", head_dim_, 1);
      std::ranges::transform(with_middle_quarters_swapped(head_dim_, head_dim_), norm.weight.begin(),
                             [&](int channel) { return stored[channel]; });
    }
    encoder_.program().add(RmsNormOp(std::move(norm)), {heads}, heads, module);
  }

  void add_normed(const std::string& module, const View& input, const std::string& norm) {
    const int width = encoder_.style().width;
    const View term = project({read(module, width, input.size())}, input, ValueType::kFloat32);
    encoder_.program().add(RmsNormOp({checkpoint_.vector(norm + ".weight", width, 1), encoder_.style().epsilon}, true),
                           {term}, encoder_.residual(), norm);
  }

  Checkpoint& checkpoint_;
  Encoder& encoder_;
  Gating gating_;
  bool clips_;
  int head_dim_;
  int kv_heads_;
};

void embed_gemma4_patches(Checkpoint& checkpoint, Encoder& encoder, const ImageProcessor& processor,
                          const std::string& name, int patch, int points) {
  const int width = encoder.style().width;
  const View pixels = encoder.input(3 * patch * patch);
  // From 0 to 1, they go to -1 to 1.
  AffineOp colours({}, {});
  for (int c = 0; c < 3; ++c) {
    colours.scales.push_back(2 * processor.scales[c]);
    colours.offsets.push_back(2 * processor.offsets[c] - 1);
  }
  const View input = encoder.value("patches", ValueType::kActivation, pixels.size(), pixels);
  encoder.program().add(std::move(colours), {pixels}, input, name);
  encoder.embed(encoder.read(name + ".input_proj", width, input.size(), false), input);
  const std::vector<float> tables = checkpoint.array(name + ".position_embedding_table", {2, points, width}, 0);
  const auto middle = tables.begin() + int64_t{points} * width;
  // No side of a picture has more patches than this.
  const int kept = std::min(points, processor.limits.rows);
  encoder.add_positions(name, {tables.begin(), tables.begin() + int64_t{kept} * width}, 1, kept);
  encoder.add_positions(name, {middle, middle + int64_t{kept} * width}, kept, 1);
}

}  // namespace

void describe_gemma4_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  Checkpoint& checkpoint = blueprint.checkpoint;
  const Setting text = text_config(checkpoint.config());
  const Setting both_ways = text["use_bidirectional_attention"];
  blueprint.towers->opens_windows = both_ways.is_string() && both_ways.keyword() == "vision";
  const ImageRecipe recipe = {
      .sizing = ImageRecipe::Sizing::kTokens,
      .markup = {"<|image|>", "<|image|>", "<|image|>", "<|image><|image|><image|>"},
      .patch = read_size(config["patch_size"], 16, 64),
      .merge = read_size(config["pooling_kernel_size"], 3, 16),
      .use = {.attends_both_ways = blueprint.towers->opens_windows, .token = text["pad_token_id"].value_or(0)},
      .mean = {0, 0, 0},
      .deviation = {1, 1, 1}};
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  const int head_dim = read_size(config["head_dim"], 64, 4096);
  if (head_dim % 4 != 0) config["head_dim"].reject("must be a multiple of 4, for 2-D RoPE");
  const EncoderStyle style = {.width = read_size(config["hidden_size"], 768, 1 << 16),
                              .heads = read_size(config["num_attention_heads"], 12, 4096),
                              .mlp_width = read_size(config["intermediate_size"], 3072),
                              .epsilon = read_positive(config["rms_norm_eps"], 1e-6F),
                              .rms_norms = true,
                              .rope = axial_rope(config, 100, {2, 1}, head_dim / 4)};
  Encoder encoder(blueprint, processor, recipe.merge * recipe.merge, style);
  const std::string tower = Encoder::find_tower(blueprint, "vision_tower");
  embed_gemma4_patches(checkpoint, encoder, *processor, tower + ".patch_embedder", recipe.patch,
                       read_size(config["position_embedding_size"], 10240));
  Gemma4Tower layers(checkpoint, encoder, config, head_dim);
  for (int layer = 0; layer < read_size(config["num_hidden_layers"], 16, 1024); ++layer)
    layers.add_layer(fmt::format("{}.encoder.layers.{}", tower, layer));

  AffineOp standard(std::vector<float>(style.width, 1), std::vector<float>(style.width));
  if (config["standardize"].value_or(false)) {
    standard.scales = checkpoint.vector(tower + ".std_scale", style.width, 1);
    standard.offsets = checkpoint.vector(tower + ".std_bias", style.width, 0);
  }
  for (int i = 0; i < style.width; ++i) {
    standard.offsets[i] *= -standard.scales[i];
    standard.scales[i] *= std::sqrt(static_cast<float>(style.width));
  }
  const View pooled = encoder.pooled(encoder.residual());
  encoder.program().add(std::move(standard), {pooled}, pooled, tower);
  const std::string embedder = Encoder::find_tower(blueprint, "embed_vision");
  encoder.write_output(encoder.read(embedder + ".embedding_projection", encoder.text_width(), style.width, false),
                       encoder.normed_by({std::vector<float>(style.width, 1), style.epsilon}, pooled, embedder));
  encoder.finish();
}

}  // namespace nybble
