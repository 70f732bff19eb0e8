#pragma once

// Layer norm of each row: (x - mean) / sqrt(variance + epsilon) * weight + bias. It may work in place.

#include "ops/portable_op.h"

namespace nybble {

struct LayerNormOp : PortableOp {
  LayerNormOp(std::vector<float> own_weights, std::vector<float> own_biases, float own_epsilon)
      : weights(std::move(own_weights)), biases(std::move(own_biases)), epsilon(own_epsilon) {}

  std::string_view name() const override { return "layer_norm"; }
  std::string describe() const override;
  // The weights, and then the biases.
  std::vector<float> constants() const override;
  int threads() const override { return weights.size() <= 256 ? 64 : 256; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  std::vector<float> weights;
  std::vector<float> biases;
  float epsilon;
};

}  // namespace nybble
