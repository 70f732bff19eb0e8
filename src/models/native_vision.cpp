// The vision encoders that take a picture at its own size, with 2-D RoPE, and merge 2 x 2 patches into a token: those
// of Qwen, Kimi-K2.5 and MiniMax-M3.

#include <algorithm>
#include <cmath>

#include "checkpoint/config.h"
#include "layers/encoder.h"
#include "models/towers.h"
#include "ops/layer_norm/layer_norm.h"

namespace nybble {
namespace {

constexpr uint8_t kTime = 0;
constexpr uint8_t kLine = 1;
constexpr uint8_t kColumn = 2;

MediaMarkup framed_markup(const std::string& opening, const std::string& token, const std::string& closing) {
  return {token, token, opening + token + closing, token};
}

// As Qwen2-VL's processor, which also has CLIP's mean and deviation unless it is told otherwise.
ImageRecipe area_recipe(MediaMarkup markup, int patch, int merge) {
  return {.sizing = ImageRecipe::Sizing::kArea,
          .markup = std::move(markup),
          .patch = patch,
          .merge = merge,
          .min_pixels = 56 * 56,
          .max_pixels = 28 * 28 * 1280,
          .mean = {0.48145466F, 0.4578275F, 0.40821073F},
          .deviation = {0.26862954F, 0.26130258F, 0.27577711F}};
}

ImageRecipe qwen_recipe(const Setting& config, int usual_patch, bool is_omni = false) {
  ImageRecipe recipe =
      area_recipe(is_omni ? framed_markup("<|vision_bos|>", "<|IMAGE|>", "<|vision_eos|>")
                          : framed_markup("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
                  read_size(config["patch_size"], usual_patch, 64), read_size(config["spatial_merge_size"], 2, 16));
  recipe.use.has_grid_positions = true;
  return recipe;
}

Rope rope_of_lines_and_columns(const Setting& config, const EncoderStyle& style) {
  if (style.head_dim() % 4 != 0) fail("2-D RoPE cannot turn heads of {} channels", style.head_dim());
  return axial_rope(config, 1e4F, {kLine, kColumn}, style.head_dim() / 4);
}

EncoderStyle qwen_style(const Setting& config, int usual_width, int usual_mlp_width) {
  EncoderStyle style = {.width = read_size(config["hidden_size"], usual_width, 1 << 16),
                        .heads = read_size(config["num_heads"], 16),
                        .mlp_width = read_size(config["intermediate_size"], usual_mlp_width)};
  style.rope = rope_of_lines_and_columns(config, style);
  return style;
}

std::vector<int> layers_in(const Setting& list, std::vector<int> layers) {
  if (list) layers.clear();
  for (const Setting& layer : list.items()) layers.push_back(layer.as<int>());
  return layers;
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
  const std::vector<int> full_layers = layers_in(config["fullatt_block_indexes"], {7, 15, 23, 31});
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
      has_inner_features ? layers_in(config["deepstack_visual_indexes"], {8, 16, 24}) : std::vector<int>{};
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

// Most settings have two keys: the published one, and the one that transformers saves.
void describe_kimi_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  require_keyword(config["mm_projector_type"], "patchmerger");
  require_keyword(config["projector_hidden_act"], "gelu");
  const int side = read_size(config["init_pos_emb_height"] | config["pos_emb_height"], 64, 1024);
  const std::vector<int> merge = layers_in(config["merge_kernel_size"], {2, 2});
  if (merge.size() != 2 || merge[0] != merge[1] || merge[0] < 1 || merge[0] > 16)
    config["merge_kernel_size"].reject("must be a small square");
  const ImageRecipe recipe = {
      .sizing = ImageRecipe::Sizing::kPatches,
      .markup = framed_markup("<|media_begin|>image<|media_content|>", "<|media_pad|>", "<|media_end|>"),
      .patch = read_size(config["patch_size"], 14, 64),
      .merge = merge[0],
      .fit = ImageRecipe::Fit::kByCenters,
      .table_side = side};
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  EncoderStyle style = {.width = read_size(config["vt_hidden_size"] | config["hidden_size"], 1152, 1 << 16),
                        .heads = read_size(config["vt_num_attention_heads"] | config["num_attention_heads"], 16),
                        .mlp_width = read_size(config["vt_intermediate_size"] | config["intermediate_size"], 4304),
                        .epsilon = 1e-5F,
                        .activation = read_gelu_form(config["hidden_act"], GeluOp::Form::kTanh),
                        .interleaved_rope = true};
  // Each frequency turns one pair by the column, and the next by the line.
  const Rope by_axis = style.rope = rope_of_lines_and_columns(config, style);
  for (size_t i = 0; i < by_axis.axes.size(); ++i) {
    style.rope.frequencies[i] = by_axis.frequencies[i / 2];
    style.rope.axes[i] = i % 2 == 0 ? kColumn : kLine;
  }
  Encoder encoder(blueprint, processor, merge[0] * merge[0], style);
  const std::string tower = Encoder::find_tower(blueprint, "vision_tower");
  const std::string table = tower + ".patch_embed.pos_emb";
  // transformers saves this and the projector's norm under other parents than they were published with.
  Checkpoint& checkpoint = blueprint.checkpoint;
  encoder.embed_patches(checkpoint.first_stored({tower + ".patch_embed.proj", tower + ".encoder.patch_embed.proj"}),
                        *processor, recipe.patch, 1, true);
  const std::string norm = checkpoint.first_stored({"mm_projector.pre_norm", "model.mm_projector.pre_norm"});
  blueprint.towers->modules.push_back(norm.substr(0, norm.rfind('.')));
  encoder.add_positions(table, checkpoint.array(table + ".weight", {side, side, style.width}, 0), side, side, true);
  for (int layer = 0; layer < read_size(config["vt_num_hidden_layers"] | config["num_hidden_layers"], 27, 1024);
       ++layer) {
    encoder.add_block(fmt::format("{}.encoder.blocks.{}", tower, layer),
                      {"norm0", {"wqkv"}, "wo", "norm1", {"mlp.fc0"}, "mlp.fc1"});
  }
  const std::string projector = Encoder::find_tower(blueprint, "mm_projector");
  const float epsilon =
      read_positive(config["projector_ln_eps"] | checkpoint.config()["projection_layer_norm_eps"], 1e-5F);
  const View tokens = encoder.merged(
      encoder.normed(encoder.normed(encoder.residual(), tower + ".encoder.final_layernorm"), norm, epsilon));
  encoder.write_output_by_mlp(projector + ".proj.0", projector + ".proj.2", tokens, tokens.size());
  encoder.finish();
}

void describe_minimax_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  Checkpoint& checkpoint = blueprint.checkpoint;
  const Setting merging = config["img_token_compression_config"].over(config);
  const std::string token = "]<]image[>[";
  ImageRecipe recipe =
      area_recipe({token, token, token, "]<]start of image[>[" + token + "]<]end of image[>["},
                  read_size(config["patch_size"], 14, 64), read_size(merging["spatial_merge_size"], 2, 16));
  recipe.max_pixels = 672 * 672;
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  EncoderStyle style = {.width = read_size(config["hidden_size"], 1280, 1 << 16),
                        .heads = read_size(config["num_attention_heads"], 16),
                        .mlp_width = read_size(config["intermediate_size"], 5120),
                        .epsilon = read_positive(config["layer_norm_eps"], 1e-5F),
                        .activation = read_gelu_form(config["hidden_act"], GeluOp::Form::kErf)};
  style.rope = axial_rope(config, 1e4F, {kTime, kLine, kColumn}, style.head_dim() / 6);
  Encoder encoder(blueprint, processor, recipe.merge * recipe.merge, style);
  const std::string tower = Encoder::find_tower(blueprint, "vision_tower") + ".vision_model";
  encoder.embed_patches(tower + ".embeddings.patch_embedding", *processor, recipe.patch,
                        read_size(merging["temporal_patch_size"], 2, 16), false);
  const std::string norm = tower + ".pre_layrnorm";
  encoder.program().add(LayerNormOp(checkpoint.vector(norm + ".weight", style.width, 1),
                                    checkpoint.vector(norm + ".bias", style.width, 0), style.epsilon),
                        {encoder.residual()}, encoder.residual(), norm);
  for (int layer = 0; layer < read_size(config["num_hidden_layers"], 32, 1024); ++layer)
    encoder.add_block(fmt::format("{}.encoder.layers.{}", tower, layer), clip_block_names());

  const int width = read_size(checkpoint.config()["projector_hidden_size"], 6144);
  const std::string projector = Encoder::find_tower(blueprint, "multi_modal_projector");
  const std::string merger = Encoder::find_tower(blueprint, "patch_merge_mlp");
  const View inner = encoder.gelu(encoder.project({encoder.read(projector + ".linear_1", width, style.width)},
                                                  encoder.narrowed(encoder.residual())));
  const View patches = encoder.project({encoder.read(projector + ".linear_2", encoder.text_width(), width)}, inner);
  encoder.write_output_by_mlp(merger + ".linear_1", merger + ".linear_2", encoder.merged(patches), width);
  encoder.finish();
}

}  // namespace nybble
