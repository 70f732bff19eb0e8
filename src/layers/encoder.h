#pragma once

// Builds the Program of an image or a sound encoder from a checkpoint, as Decoder does for a language model. Its rows
// are patches or frames until merged(), and tokens from there on.
//
// Attention runs on the language model's paged kernels, with spans that attend both ways. No layer needs another's
// keys, so all share one kernel and one cache. Ranks may share out the heads and the MLPs' channels of its blocks.

#include "base/error.h"
#include "layers/decoder.h"
#include "media/image_processor.h"
#include "ops/gelu/gelu.h"

namespace nybble {

// The modules of a pre-norm block, under its own name.
struct BlockNames {
  std::string attention_norm;
  std::vector<std::string> qkv;  // one for all three, or one each
  std::string output;
  std::string mlp_norm;
  std::vector<std::string> up;  // or a gate and then that, for SwiGLU
  std::string down;
};

// Those of CLIP and SigLIP.
BlockNames clip_block_names();

struct EncoderStyle {
  int width = 0;
  int heads = 0;
  int mlp_width = 0;
  float epsilon = 1e-6F;
  GeluOp::Form activation = GeluOp::Form::kTanh;
  bool rms_norms = false;  // or else layer norms
  bool key_bias = true;
  bool interleaved_rope = false;  // q and k are stored with each pair of channels side by side
  Rope rope;

  int head_dim() const { return width / heads; }
};

GeluOp::Form read_gelu_form(const Setting& activation, GeluOp::Form fallback);

class Encoder {
 public:
  Encoder(const Blueprint& blueprint, std::shared_ptr<const Processor> processor, int rows_a_token, EncoderStyle style);

  // The name under which a tower's module is stored, of those that its ancestors may have. It then counts as read.
  static std::string find_tower(const Blueprint& blueprint, const std::string& module);

  Program& program() { return own_.program; }
  EncoderLayout& layout() { return own_.layout; }
  const EncoderStyle& style() const { return style_; }
  const View& residual() const { return residual_; }
  // Of the language model.
  int text_width() const;

  // The first layer of a vision encoder: a convolution over a patch, or over `frames` copies of it.
  void embed_patches(const std::string& module, const ImageProcessor& processor, int patch, int frames, bool biased);
  // The same for inputs and weights of any other kind. The first gives the rows as they come, in fp32.
  View input(int columns);
  void embed(Part part, const View& input);
  void add_positions(const std::string& module, std::vector<float> table, int height, int width, bool bicubic = false);
  void add_block(const std::string& name, const BlockNames& names, bool has_windows = false);
  // Hands the program over. Each output must have been written.
  void finish();

  // The parts of blocks and of projectors.
  View value(const std::string& name, ValueType type, int columns, const View& like);
  Part read(const std::string& module, int outputs, int inputs, bool biased = true);
  // From weights that were rearranged, in the narrowest type that holds them.
  static Part part_of(const std::string& module, int outputs, std::vector<float> weights, std::vector<float> bias = {});
  View project(std::vector<Part> parts, const View& input, ValueType type = ValueType::kActivation);
  View project_into(std::vector<Part> parts, const View& input, const View& output);
  // New values that ranks share out: q, k and v, and the output of an MLP's first layer or, side by side, first two.
  View qkv_value(const std::string& name, int kv_heads, int head_dim);
  View mlp_value(const std::string& name, int layers);
  // The same values in the activation type.
  View narrowed(const View& input);
  View normed(const View& input, const std::string& module, std::optional<float> epsilon = std::nullopt);
  View normed_by(RmsNorm norm, const View& input, const std::string& module);
  // A layer norm of the residual stream, in place.
  void norm_residual(const std::string& module);
  View gated(const std::string& module, const View& both, const Gating& gating);
  View attend(const std::string& module, const View& qkv, int head_dim, float score_scale, bool has_windows);
  View gelu(const View& values, GeluOp::Form form = GeluOp::Form::kErf);
  // The rows of each token side by side, or their mean in fp32.
  View merged(const View& input);
  View pooled(const View& input);
  // Ends in the output number `index` of `count`.
  void write_output(Part part, const View& input, int index = 0, int count = 1);
  // The same through two layers with a GELU between them.
  void write_output_by_mlp(const std::string& first, const std::string& second, const View& input, int width,
                           int index = 0, int count = 1);

 private:
  View add_layer_norm(const View& input, const View& output, const std::string& module, float epsilon);

  const Blueprint& blueprint_;
  Checkpoint& checkpoint_;
  EncoderProgram own_;
  EncoderStyle style_;
  View residual_;
  std::string attention_;  // the module whose kernel all layers share
  int heads_axis_ = -1;    // which they must therefore cut alike
};

}  // namespace nybble
