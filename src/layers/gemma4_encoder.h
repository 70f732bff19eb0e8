#pragma once

// The blocks of Gemma 4's vision encoder: Gemma's own with 2-D RoPE, and in the small models a clip on each side of
// every linear layer. models/gemma4_vision.cpp calls it.

#include "layers/encoder.h"

namespace nybble {

class Gemma4EncoderBlocks {
 public:
  Gemma4EncoderBlocks(Checkpoint& checkpoint, Encoder& encoder, const Setting& config, int head_dim);

  void add(const std::string& name);

 private:
  Part read(const std::string& module, int outputs, int inputs = 0);
  // Each part fills one run of the output, if that is sharded.
  View project(const std::vector<Part>& parts, const View& input, const View& output);
  View clip(const std::string& bounds, const View& from, const View& to);
  void norm_heads(const std::string& module, const View& heads, bool has_weights);
  void add_normed(const std::string& module, const View& input, const std::string& norm);

  Checkpoint& checkpoint_;
  Encoder& encoder_;
  Gating gating_;
  bool clips_;
  int head_dim_;
  int kv_heads_;
};

}  // namespace nybble
