// Kimi-K2.5's vision encoder, MoonViT: 2-D RoPE, and a table of positions that is stretched to the picture.

#include "checkpoint/config.h"
#include "layers/vision.h"
#include "models/towers.h"

namespace nybble {

// Most settings have two keys: the published one, and the one that transformers saves.
void describe_kimi_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  require_keyword(config["mm_projector_type"], "patchmerger");
  require_keyword(config["projector_hidden_act"], "gelu");
  const int side = read_size(config["init_pos_emb_height"] | config["pos_emb_height"], 64, 1024);
  const std::vector<int> merge = read_integers(config["merge_kernel_size"], {2, 2});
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
    style.rope.axes[i] = i % 2 == 0 ? kColumnAxis : kLineAxis;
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

}  // namespace nybble
