// The vision encoders of Qwen2.5-VL and Omni, with windows, and of Qwen3-VL and Qwen3.5, with a table of positions.

#include <algorithm>
#include <cmath>

#include "checkpoint/config.h"
#include "layers/vision.h"
#include "models/towers.h"

namespace nybble {
namespace {

ImageRecipe qwen_recipe(const Setting& config, int usual_patch, bool is_omni = false) {
  ImageRecipe recipe =
      area_recipe(is_omni ? framed_markup("<|vision_bos|>", "<|IMAGE|>", "<|vision_eos|>")
                          : framed_markup("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
                  read_size(config["patch_size"], usual_patch, 64), read_size(config["spatial_merge_size"], 2, 16));
  recipe.use.has_grid_positions = true;
  return recipe;
}

EncoderStyle qwen_style(const Setting& config, int usual_width, int usual_mlp_width) {
  EncoderStyle style = {.width = read_size(config["hidden_size"], usual_width, 1 << 16),
                        .heads = read_size(config["num_heads"], 16),
                        .mlp_width = read_size(config["intermediate_size"], usual_mlp_width)};
  style.rope = rope_of_lines_and_columns(config, style);
  return style;
}

}  // namespace

void describe_qwen2_5_vision(const Blueprint& blueprint, bool is_omni) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  require_keyword(config["hidden_act"], "silu");
  ImageRecipe recipe = qwen_recipe(config, 14, is_omni);
  recipe.window = read_size(config["window_size"], 112) / recipe.merge / recipe.patch;
  if (recipe.window < 1) config["window_size"].reject("is smaller than a token");
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  EncoderStyle style = qwen_style(config, 3584, 3420);
  style.rms_norms = true;
  Encoder encoder(blueprint, processor, recipe.merge * recipe.merge, style);
  const std::string tower = Encoder::find_tower(blueprint, "visual");
  encoder.embed_patches(tower + ".patch_embed.proj", *processor, recipe.patch,
                        read_size(config["temporal_patch_size"], 2, 16), false);
  BlockNames names = {"norm1", {"attn.qkv"}, "attn.proj", "norm2", {"mlp.gate_proj", "mlp.up_proj"}, "mlp.down_proj"};
  if (is_omni) names.qkv = {"attn.q", "attn.k", "attn.v"};
  const std::vector<int> full_layers = read_integers(config["fullatt_block_indexes"], {7, 15, 23, 31});
  for (int layer = 0; layer < read_size(config["depth"], 32, 1024); ++layer)
    encoder.add_block(fmt::format("{}.blocks.{}", tower, layer), names, std::ranges::count(full_layers, layer) == 0);
  const View tokens = encoder.merged(encoder.normed(encoder.residual(), tower + ".merger.ln_q"));
  encoder.write_output_by_mlp(tower + ".merger.mlp.0", tower + ".merger.mlp.2", tokens, tokens.size());
  blueprint.towers->mrope = {{16, 24, 24}, false};
  encoder.finish();
}

void describe_qwen3_vision(const Blueprint& blueprint, bool has_inner_features) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  ImageRecipe recipe = qwen_recipe(config, 16);
  recipe.fit = ImageRecipe::Fit::kByCorners;
  const int points = read_size(config["num_position_embeddings"], 2304);
  const int side = recipe.table_side = static_cast<int>(std::sqrt(points));
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  EncoderStyle style = qwen_style(config, 1152, 4304);
  style.activation = read_gelu_form(config["hidden_act"], GeluOp::Form::kTanh);
  Encoder encoder(blueprint, processor, recipe.merge * recipe.merge, style);
  const std::string tower = Encoder::find_tower(blueprint, "visual");
  encoder.embed_patches(tower + ".patch_embed.proj", *processor, recipe.patch,
                        read_size(config["temporal_patch_size"], 2, 16), true);
  encoder.add_positions(tower + ".pos_embed",
                        blueprint.checkpoint.array(tower + ".pos_embed.weight", {points, style.width}, 0), side, side);

  const int depth = read_size(config["depth"], 27, 1024);
  const std::vector<int> tapped =
      has_inner_features ? read_integers(config["deepstack_visual_indexes"], {8, 16, 24}) : std::vector<int>{};
  int written = 0;
  const auto write = [&](const std::string& merger, const View& tokens, int index) {
    encoder.write_output_by_mlp(merger + ".linear_fc1", merger + ".linear_fc2", tokens, tokens.size(), index,
                                1 + static_cast<int>(tapped.size()));
  };
  for (int layer = 0; layer < depth; ++layer) {
    encoder.add_block(fmt::format("{}.blocks.{}", tower, layer),
                      {"norm1", {"attn.qkv"}, "attn.proj", "norm2", {"mlp.linear_fc1"}, "mlp.linear_fc2"});
    const auto tap = std::ranges::find(tapped, layer);
    if (tap == tapped.end()) continue;
    const std::string merger = fmt::format("{}.deepstack_merger_list.{}", tower, tap - tapped.begin());
    write(merger, encoder.normed(encoder.merged(encoder.residual()), merger + ".norm"), ++written);
  }
  if (written != std::ssize(tapped)) config["deepstack_visual_indexes"].reject("must name layers, each once");
  write(tower + ".merger", encoder.merged(encoder.normed(encoder.residual(), tower + ".merger.norm")), 0);
  blueprint.towers->mrope = {has_inner_features ? std::vector{24, 20, 20} : std::vector{11, 11, 10}, true};
  encoder.finish();
}

}  // namespace nybble
