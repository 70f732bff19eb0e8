#pragma once

// Adds a block's result to the four streams of hyper-connections, and mixes them, in place. The inputs are that result
// and 20 logits, each of which is scaled and gets its bias. The first four give post = 2 sigmoid(logit). The others
// give a 4 x 4 matrix C: a softmax of each row, whose columns and rows are then divided by their sums in turn
// (Sinkhorn).
//
//   stream j = post[j] * result + the sum over i of C[i][j] * stream i

#include "ops/hyper_read/hyper_read.h"

namespace nybble {

struct HyperWriteOp : PortableOp {
  static constexpr int kLogits = kStreams + kStreams * kStreams;

  std::string_view name() const override { return "hyper_write"; }
  bool accumulates() const override { return true; }
  std::vector<float> constants() const override { return biases; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  float post_scale = 1;
  float matrix_scale = 1;
  std::vector<float> biases;
  int rounds = 1;     // of dividing the columns; the rows are divided between them
  float epsilon = 0;  // is added to the softmax, and to every sum
};

}  // namespace nybble
