// Qwen2.5-Omni's sound encoder, which is Whisper's within chunks of a few seconds. media/sound_processor.h says how its
// two convolutions become GEMMs.

#include <cmath>

#include "checkpoint/config.h"
#include "layers/encoder.h"
#include "media/sound_processor.h"
#include "models/towers.h"

namespace nybble {
namespace {

constexpr int kTaps = SoundProcessor::kTaps;

// A stored kernel is [output][input][tap], and a row is [tap][input].
std::vector<float> kernel_by_tap(Checkpoint& checkpoint, const std::string& module, int outputs, int inputs) {
  const std::vector<float> stored = checkpoint.array(module + ".weight", {outputs, inputs, kTaps}, 0x1p-6F);
  std::vector<float> weights(stored.size());
  const size_t size = size_t{kTaps} * inputs;
  for (size_t i = 0; i < stored.size(); ++i)
    weights[i / size * size + i % kTaps * inputs + i % size / kTaps] = stored[i];
  return weights;
}

// The first convolution with its bias, three times along the diagonal.
Part first_convolution(Checkpoint& checkpoint, const std::string& module, int width, int bins) {
  const std::vector<float> kernel = kernel_by_tap(checkpoint, module, width, bins);
  const std::vector<float> bias = checkpoint.vector(module + ".bias", width, 0);
  const size_t size = size_t{kTaps} * bins;
  std::vector<float> weights(size_t{kTaps} * width * kTaps * (size + 1));
  for (size_t row = 0; row < size_t{kTaps} * width; ++row) {
    float* block = &weights[(row * kTaps + row / width) * (size + 1)];
    *std::copy_n(&kernel[row % width * size], size, block) = bias[row % width];
  }
  return Encoder::part_of(module, kTaps * width, std::move(weights));
}

std::vector<float> sinusoids(int positions, int width) {
  const int half = width / 2;
  std::vector<float> table(size_t{1} * positions * width);
  for (int position = 0; position < positions; ++position) {
    for (int i = 0; i < half; ++i) {
      const double angle = position * std::pow(1e4, -1.0 * i / std::max(half - 1, 1));
      table[position * width + i] = std::sin(angle);
      table[position * width + half + i] = std::cos(angle);
    }
  }
  return table;
}

}  // namespace

void describe_omni_audio(const Blueprint& blueprint) {
  const Setting config = blueprint.audio_config();
  if (!config) return;
  Checkpoint& checkpoint = blueprint.checkpoint;
  const int bins = read_size(config["num_mel_bins"], 128, 1024);
  const int chunk_rows = read_size(config["n_window"], 100, 4096);
  const auto processor =
      std::make_shared<SoundProcessor>(MediaMarkup{"<|AUDIO|>", "<|AUDIO|>", "<|audio_bos|><|AUDIO|><|audio_eos|>"},
                                       bins, chunk_rows, blueprint.towers->sounds.value());
  const EncoderStyle style = {.width = read_size(config["d_model"], 1280, 1 << 16),
                              .heads = read_size(config["encoder_attention_heads"], 20),
                              .mlp_width = read_size(config["encoder_ffn_dim"], 5120),
                              .epsilon = 1e-5F,
                              .activation = read_gelu_form(config["activation_function"], GeluOp::Form::kErf),
                              .key_bias = false};
  const int width = style.width;
  Encoder encoder(blueprint, processor, 2, style);
  const std::string tower = Encoder::find_tower(blueprint, "audio_tower");
  const View frames = encoder.narrowed(encoder.input(kTaps * processor->tap_columns()));
  const View taps =
      encoder.gelu(encoder.project({first_convolution(checkpoint, tower + ".conv1", width, bins)}, frames));
  encoder.embed(Encoder::part_of(tower + ".conv2", width, kernel_by_tap(checkpoint, tower + ".conv2", width, width),
                                 checkpoint.vector(tower + ".conv2.bias", width, 0)),
                taps);
  encoder.gelu(encoder.residual());
  encoder.add_positions(tower, sinusoids(chunk_rows, width), 1, chunk_rows);
  BlockNames names = clip_block_names();
  names = {"self_attn_layer_norm", names.qkv, names.output, "final_layer_norm", {"fc1"}, "fc2"};
  for (int layer = 0; layer < read_size(config["encoder_layers"], 32, 1024); ++layer)
    encoder.add_block(fmt::format("{}.layers.{}", tower, layer), names);
  encoder.write_output(encoder.read(tower + ".proj", encoder.text_width(), width),
                       encoder.normed(encoder.pooled(encoder.residual()), tower + ".ln_post"));
  checkpoint.leave_unread(tower + ".audio_bos_eos_token", "the model never uses it");
  encoder.finish();
}

}  // namespace nybble
