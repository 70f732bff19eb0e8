// MiniMax-M3's vision encoder: CLIP's blocks with 3-D RoPE, an MLP for each patch, and then one for each token.

#include "checkpoint/config.h"
#include "layers/vision.h"
#include "models/towers.h"

namespace nybble {

void describe_minimax_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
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
  style.rope = axial_rope(config, 1e4F, {kTimeAxis, kLineAxis, kColumnAxis}, style.head_dim() / 6);
  Encoder encoder(blueprint, processor, recipe.merge * recipe.merge, style);
  const std::string tower = Encoder::find_tower(blueprint, "vision_tower") + ".vision_model";
  encoder.embed_patches(tower + ".embeddings.patch_embedding", *processor, recipe.patch,
                        read_size(merging["temporal_patch_size"], 2, 16), false);
  encoder.norm_residual(tower + ".pre_layrnorm");
  for (int layer = 0; layer < read_size(config["num_hidden_layers"], 32, 1024); ++layer)
    encoder.add_block(fmt::format("{}.encoder.layers.{}", tower, layer), clip_block_names());

  const int width = read_size(blueprint.checkpoint.config()["projector_hidden_size"], 6144);
  const std::string projector = Encoder::find_tower(blueprint, "multi_modal_projector");
  const std::string merger = Encoder::find_tower(blueprint, "patch_merge_mlp");
  const View inner = encoder.gelu(encoder.project({encoder.read(projector + ".linear_1", width, style.width)},
                                                  encoder.narrowed(encoder.residual())));
  const View patches = encoder.project({encoder.read(projector + ".linear_2", encoder.text_width(), width)}, inner);
  encoder.write_output_by_mlp(merger + ".linear_1", merger + ".linear_2", encoder.merged(patches), width);
  encoder.finish();
}

}  // namespace nybble
