#pragma once

// A causal depthwise convolution and then SiLU, as before the delta rule and the selective scan: each channel of a
// token is a weighted sum of that channel in its sequence's last few tokens, plus any bias. It cannot work in place.
//
// Its state is the window of the last taps - 1 inputs, the oldest first, each a row of all channels.

#include "ops/portable_op.h"

namespace nybble {

struct CausalConvOp : PortableOp {
  static constexpr int kMaxTaps = 10;

  // With at least two taps.
  CausalConvOp(std::vector<float> own_weights, int own_taps, std::vector<float> own_biases = {})
      : weights(std::move(own_weights)), taps(own_taps), biases(std::move(own_biases)) {}

  std::string_view name() const override { return "causal_conv"; }
  std::string describe() const override;
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;
  int64_t state_floats() const override { return int64_t{taps - 1} * channels(); }
  // The weights, and then the biases.
  std::vector<float> constants() const override;
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int channels() const { return static_cast<int>(weights.size()) / taps; }

  std::vector<float> weights;  // [channels, taps]; the last tap is for the token itself
  int taps;
  std::vector<float> biases;  // may be empty
};

}  // namespace nybble
