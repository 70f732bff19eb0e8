#pragma once

// The gated delta rule, which is the recurrent layer of Qwen3.5 and Qwen3-Next. The inputs are [q | k | v] and [b | a],
// with one b and one a for each value head. Value head h uses key head h / (value_heads / key_heads).
//
// A value head's state is a matrix S of [key_dim, value_dim]. With q and k of unit length, each token does
//
//   S = exp(-rate * softplus(a + time_bias)) S
//   S = S + k (sigmoid(b) (v - S^T k))^T
//   output = S^T q / sqrt(key_dim)
//
// S is rounded to fp32 after every token, so it does not matter where a sequence is cut into steps.

#include "ops/portable_op.h"

namespace nybble {

struct DeltaHeads {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;

  int key_head_of(int value_head) const { return value_head / (value_heads / key_heads); }
  int key_columns() const { return key_heads * key_dim; }
  int value_columns() const { return value_heads * value_dim; }
  int input_columns() const { return 2 * key_columns() + value_columns(); }
};

struct GatedDeltaRuleOp : PortableOp {
  // The portable kernel keeps a column of S in a thread's registers.
  static constexpr int kMaxKeyDim = 128;
  // It is added to the squares of q and of k.
  static constexpr float kEpsilon = 1e-6F;

  GatedDeltaRuleOp(const DeltaHeads& own_heads, std::vector<float> own_rates, std::vector<float> own_time_biases)
      : heads(own_heads), rates(std::move(own_rates)), time_biases(std::move(own_time_biases)) {}

  std::string_view name() const override { return "gated_delta_rule"; }
  std::string describe() const override;
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;
  int64_t state_floats() const override { return int64_t{heads.key_dim} * heads.value_columns(); }
  // The rates, and then the biases.
  std::vector<float> constants() const override;
  int threads() const override { return heads.value_dim <= 64 ? 64 : 128; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  // What a token multiplies the state of a value head by.
  double decay(int head, float a) const;

  DeltaHeads heads;
  std::vector<float> rates;  // one for each value head, like the biases
  std::vector<float> time_biases;
};

// For tests: one with made-up rates, from heads that forget at once to heads that keep nearly all.
OpProblem gated_delta_rule_example(const DeltaHeads& heads);

}  // namespace nybble
