#pragma once

// Kimi delta attention (KDA), which is the recurrent layer of GLM-5.3-Flash: the gated delta rule with a decay for each
// channel of a key. The inputs are [q | k | v], a forget gate f as wide as k, and a b for each head.
//
// A head's state is a square matrix S. With q and k of unit length, each token does
//
//   row i of S = exp(least * sigmoid(rate * (f[i] + bias[i]))) row i of S
//   S = S + k (sigmoid(b) (v - S^T k))^T
//   output = S^T q / sqrt(dim)
//
// S is rounded to fp32 after every token, so it does not matter where a sequence is cut into steps.

#include "ops/portable_op.h"

namespace nybble {

struct KimiDeltaRuleOp : PortableOp {
  // The portable kernel keeps S in registers.
  static constexpr int kMaxDim = 128;
  // It is added to the squares of q and of k.
  static constexpr float kEpsilon = 1e-6F;

  KimiDeltaRuleOp(std::vector<float> own_rates, std::vector<float> own_biases, float own_least)
      : rates(std::move(own_rates)), biases(std::move(own_biases)), least(own_least) {}

  std::string_view name() const override { return "kimi_delta_rule"; }
  std::string describe() const override;
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;
  int64_t state_floats() const override { return int64_t{heads()} * dim() * dim(); }
  // The rates, and then the biases.
  std::vector<float> constants() const override;
  int threads() const override { return kMaxDim; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int heads() const { return static_cast<int>(rates.size()); }
  int dim() const { return static_cast<int>(biases.size() / rates.size()); }

  std::vector<float> rates;   // one for each head
  std::vector<float> biases;  // one for each channel
  float least;                // of the logarithm of a decay
};

}  // namespace nybble
