#pragma once

// The shared layers that families are composed from.

#include <memory>
#include <string>

#include "checkpoint/checkpoint.h"
#include "models/model.h"

namespace nybble {

struct AttentionStyle {
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;  // q_norm and k_norm
  int window = 0;
};

// Reads the sizes that all decoders share, and appends blocks to a model.
class Decoder {
 public:
  // `head_dim` is the family's default, if that is not the hidden size over the heads.
  explicit Decoder(Checkpoint& checkpoint, int head_dim = 0);

  const Setting& config() const { return checkpoint_.config(); }
  int layers() const { return layers_; }

  void add_self_attention(int layer, const AttentionStyle& style);
  void add_gated_mlp(int layer, bool biased);
  // Adds the embedding table, the final norm and the head.
  std::unique_ptr<Model> finish();

 private:
  static std::string name_in(int layer, std::string_view module);

  Checkpoint& checkpoint_;
  std::unique_ptr<Model> model_;
  int layers_;
  float epsilon_;
  AttentionProblem heads_;
  Rope rope_;
};

}  // namespace nybble
