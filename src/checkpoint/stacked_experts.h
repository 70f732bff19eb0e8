#pragma once

#include "checkpoint/dialects/dialect.h"

namespace nybble {

// One linear layer of all experts, which some checkpoints keep in tensors whose first axis is the expert.
struct StackedExperts {
  std::string parent;  // such as "model.layers.0.mlp.experts"
  int count = 0;
  Module each;  // named by its last part
  bool biased = false;
  bool transposed = false;  // floats are [experts, inputs, outputs]
};

// If such tensors are stored, gives each expert's share the name that a layer of its own would have.
void unstack_experts(TensorStore& tensors, const StackedExperts& stack);

}  // namespace nybble
