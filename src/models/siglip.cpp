// The two families that see through SigLIP, at one size of picture: SmolVLM in tiles, and Gemma 3 as a whole.

#include <cmath>

#include "checkpoint/config.h"
#include "layers/encoder.h"
#include "models/towers.h"

namespace nybble {
namespace {

// Up to and without its last norm, whose name it returns.
std::string add_siglip(const Blueprint& blueprint, Encoder& encoder, const Setting& config,
                       const ImageProcessor& processor, const ImageRecipe& recipe, const std::string& tower) {
  const int side = recipe.side / recipe.patch;
  const std::string table = tower + ".embeddings.position_embedding";
  encoder.embed_patches(tower + ".embeddings.patch_embedding", processor, recipe.patch, 1, true);
  encoder.add_positions(table, blueprint.checkpoint.array(table + ".weight", {side * side, encoder.style().width}, 0),
                        side, side);
  for (int layer = 0; layer < read_size(config["num_hidden_layers"], 12, 1024); ++layer)
    encoder.add_block(fmt::format("{}.encoder.layers.{}", tower, layer), clip_block_names());
  return tower + ".post_layernorm";
}

EncoderStyle siglip_style(const Setting& config, int usual_width, int usual_heads) {
  return {.width = read_size(config["hidden_size"], usual_width, 1 << 16),
          .heads = read_size(config["num_attention_heads"], usual_heads),
          .mlp_width = read_size(config["intermediate_size"], 3072),
          .epsilon = read_positive(config["layer_norm_eps"], 1e-6F),
          .activation = read_gelu_form(config["hidden_act"], GeluOp::Form::kTanh)};
}

// Pixels past the last whole patch are left out, as by the convolution.
void require_whole_tokens(const Setting& config, const ImageRecipe& recipe) {
  if (recipe.merge < 1 || recipe.side < recipe.patch || recipe.side / recipe.patch % recipe.merge != 0)
    config["image_size"].reject("is not a whole number of tokens wide");
}

}  // namespace

void describe_smolvlm_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  const ImageRecipe recipe = {.sizing = ImageRecipe::Sizing::kTiles,
                              .markup = {"<image>", "<image>", "<image>"},
                              .patch = read_size(config["patch_size"], 32, 64),
                              .merge = read_size(blueprint.checkpoint.config()["scale_factor"], 2, 16),
                              .side = read_size(config["image_size"], 224, 4096)};
  require_whole_tokens(config, recipe);
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  Encoder encoder(blueprint, processor, recipe.merge * recipe.merge, siglip_style(config, 1152, 16));
  const std::string norm =
      add_siglip(blueprint, encoder, config, *processor, recipe, Encoder::find_tower(blueprint, "vision_model"));
  const View tokens = encoder.merged(encoder.normed(encoder.residual(), norm));
  const std::string connector = Encoder::find_tower(blueprint, "connector");
  encoder.write_output(
      encoder.read(connector + ".modality_projection.proj", encoder.text_width(), tokens.size(), false), tokens);
  encoder.finish();
}

void describe_gemma3_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  Checkpoint& checkpoint = blueprint.checkpoint;
  ImageRecipe recipe = {.markup = {"<image_soft_token>", "<start_of_image>", "<start_of_image>",
                                   "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"},
                        .patch = read_size(config["patch_size"], 16, 64),
                        .side = read_size(config["image_size"], 224, 4096)};
  recipe.use.attends_both_ways = true;
  recipe.merge = recipe.side / recipe.patch /
                 static_cast<int>(std::sqrt(read_size(checkpoint.config()["mm_tokens_per_image"], 256)));
  require_whole_tokens(config, recipe);
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  Encoder encoder(blueprint, processor, recipe.merge * recipe.merge, siglip_style(config, 768, 12));
  std::string tower = Encoder::find_tower(blueprint, "vision_tower");
  if (checkpoint.stores(tower + ".vision_model")) tower += ".vision_model";
  checkpoint.leave_unread(tower + ".head", "Gemma does not use SigLIP's pooling");
  const std::string norm = add_siglip(blueprint, encoder, config, *processor, recipe, tower);
  const View pooled = encoder.pooled(encoder.normed(encoder.residual(), norm));

  const std::string projector = Encoder::find_tower(blueprint, "multi_modal_projector");
  const int width = pooled.size();
  const int text_width = encoder.text_width();
  RmsNorm soft_norm{checkpoint.vector(projector + ".mm_soft_emb_norm.weight", width, 0), encoder.style().epsilon};
  for (float& weight : soft_norm.weight) weight += 1;
  const std::vector<float> stored =
      checkpoint.array(projector + ".mm_input_projection_weight", {width, text_width}, 0x1p-6F);
  std::vector<float> transposed(stored.size());
  for (size_t i = 0; i < stored.size(); ++i) transposed[i % text_width * width + i / text_width] = stored[i];
  encoder.write_output(Encoder::part_of(projector, text_width, std::move(transposed)),
                       encoder.normed_by(std::move(soft_norm), pooled, projector));
  blueprint.towers->opens_full_attention = blueprint.towers->opens_windows = true;
  encoder.finish();
}

}  // namespace nybble
