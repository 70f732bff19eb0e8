// Gemma 4's vision encoders, with a table of positions for each axis. That of the unified model, 12B, has no blocks: it
// projects the pixels of each token.

#include <cmath>

#include "checkpoint/config.h"
#include "layers/gemma4_encoder.h"
#include "layers/vision.h"
#include "models/towers.h"
#include "ops/affine/affine.h"

namespace nybble {
namespace {

// It also opens the layers with windows to pictures, where the config says so or the family usually does.
ImageRecipe gemma4_recipe(const Blueprint& blueprint, const Setting& config, bool usually_opens) {
  constexpr const char* kKey = "use_bidirectional_attention";
  const Setting text = text_config(blueprint.checkpoint.config());
  const bool attends_both_ways = blueprint.towers->opens_windows =
      text[kKey] ? text[kKey].is_string() && text[kKey].keyword() == "vision"
                 : usually_opens && !is_null_in(text, kKey);
  return {.sizing = ImageRecipe::Sizing::kTokens,
          .markup = {"<|image|>", "<|image|>", "<|image|>", "<|image><|image|><image|>"},
          .patch = read_size(config["patch_size"], 16, 64),
          .merge = read_size(config["pooling_kernel_size"], 3, 16),
          .use = {.attends_both_ways = attends_both_ways, .token = text["pad_token_id"].value_or(0)},
          .mean = {0, 0, 0},
          .deviation = {1, 1, 1}};
}

// The pixels' colours, times a factor and plus a term.
View scaled_pixels(Encoder& encoder, const ImageProcessor& processor, int patch, ValueType type, float factor,
                   float term) {
  const View pixels = encoder.input(3 * patch * patch);
  AffineOp colours({}, {});
  for (int c = 0; c < 3; ++c) {
    colours.scales.push_back(factor * processor.scales[c]);
    colours.offsets.push_back(factor * processor.offsets[c] + term);
  }
  return encoder.program().add(std::move(colours), {pixels}, encoder.value("patches", type, pixels.size(), pixels),
                               "patches");
}

// The rows of the columns' table and of the lines' lie in two runs, or else in turn.
void add_positions_by_axis(Checkpoint& checkpoint, Encoder& encoder, const std::string& tensor, int points,
                           bool in_turn) {
  const int width = encoder.style().width;
  const std::vector<float> both =
      checkpoint.array(tensor, in_turn ? Shape{points, 2, width} : Shape{2, points, width}, 0);
  // No side of a picture has more patches than this.
  const int kept = std::min(points, encoder.layout().processor->limits.rows);
  for (int axis = 0; axis < 2; ++axis) {
    std::vector<float> table(size_t{1} * kept * width);
    for (int64_t i = 0; i < kept; ++i)
      std::copy_n(&both[(in_turn ? 2 * i + axis : axis * points + i) * width], width, &table[i * width]);
    encoder.add_positions(tensor, std::move(table), axis == 0 ? 1 : kept, axis == 0 ? kept : 1);
  }
}

void project_for_text(Encoder& encoder, const std::string& embedder, const View& tokens, float epsilon) {
  encoder.write_output(encoder.read(embedder + ".embedding_projection", encoder.text_width(), tokens.size(), false),
                       encoder.normed_by({std::vector<float>(tokens.size(), 1), epsilon}, tokens, embedder));
  encoder.finish();
}

}  // namespace

void describe_gemma4_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  Checkpoint& checkpoint = blueprint.checkpoint;
  const ImageRecipe recipe = gemma4_recipe(blueprint, config, false);
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  const int head_dim = read_size(config["head_dim"], 64, 4096);
  if (head_dim % 4 != 0) config["head_dim"].reject("must be a multiple of 4, for 2-D RoPE");
  const EncoderStyle style = {.width = read_size(config["hidden_size"], 768, 1 << 16),
                              .heads = read_size(config["num_attention_heads"], 12, 4096),
                              .mlp_width = read_size(config["intermediate_size"], 3072),
                              .epsilon = read_positive(config["rms_norm_eps"], 1e-6F),
                              .rms_norms = true,
                              .rope = axial_rope(config, 100, {kColumnAxis, kLineAxis}, head_dim / 4)};
  Encoder encoder(blueprint, processor, recipe.merge * recipe.merge, style);
  const std::string tower = Encoder::find_tower(blueprint, "vision_tower");
  const std::string embedder = tower + ".patch_embedder";
  const View pixels = scaled_pixels(encoder, *processor, recipe.patch, ValueType::kActivation, 2, -1);
  encoder.embed(encoder.read(embedder + ".input_proj", style.width, pixels.size(), false), pixels);
  add_positions_by_axis(checkpoint, encoder, embedder + ".position_embedding_table",
                        read_size(config["position_embedding_size"], 10240), false);
  Gemma4EncoderBlocks blocks(checkpoint, encoder, config, head_dim);
  for (int layer = 0; layer < read_size(config["num_hidden_layers"], 16, 1024); ++layer)
    blocks.add(fmt::format("{}.encoder.layers.{}", tower, layer));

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
  project_for_text(encoder, Encoder::find_tower(blueprint, "embed_vision"), pooled, style.epsilon);
}

void describe_gemma4_unified_vision(const Blueprint& blueprint) {
  const Setting config = blueprint.vision_config();
  if (!config) return;
  Checkpoint& checkpoint = blueprint.checkpoint;
  ImageRecipe recipe = gemma4_recipe(blueprint, config, true);
  recipe.joins_patches = true;
  const auto processor = std::make_shared<ImageProcessor>(recipe, blueprint.towers->images.value());
  const int width = read_size(config["mm_embed_dim"], 3840, 1 << 16);
  Encoder encoder(blueprint, processor, 1, {.width = width, .heads = 1, .epsilon = 1e-5F});
  // As published, its modules have two parents. In transformers' memory they have one.
  const std::string projector = Encoder::find_tower(blueprint, "embed_vision");
  const bool is_one = checkpoint.stores(projector + ".patch_dense");
  const std::string tower = is_one ? projector : Encoder::find_tower(blueprint, "vision_embedder");
  const View pixels = scaled_pixels(encoder, *processor, recipe.patch * recipe.merge, ValueType::kFloat32, 1, 0);
  encoder.embed(encoder.read(tower + ".patch_dense", width, pixels.size()),
                encoder.normed(pixels, tower + ".patch_ln1"));
  encoder.norm_residual(tower + ".patch_ln2");
  add_positions_by_axis(checkpoint, encoder, tower + ".pos_embedding", read_size(config["mm_posemb_size"], 1120), true);
  encoder.norm_residual(tower + ".pos_norm");
  project_for_text(encoder, projector + (is_one ? ".multimodal_embedder" : ""), encoder.residual(),
                   read_positive(config["rms_norm_eps"], 1e-6F));
}

}  // namespace nybble
