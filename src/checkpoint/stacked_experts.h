#pragma once

// Some checkpoints keep each linear layer of all experts in one tensor, whose first axis is the expert. The Checkpoint
// calls this to give each expert's slice the names that a layer of its own would have, so that no dialect need know.

#include "checkpoint/dialects/dialect.h"

namespace nybble {

struct StackedLayer {
  Module each;             // named by its last part
  std::string other_name;  // the whole name that the stack may have instead, as in Granite
};

struct StackedExperts {
  std::string parent;  // such as "model.layers.0.mlp.experts"
  int count = 0;
  std::vector<StackedLayer> layers;
  bool biased = false;
  bool transposed = false;  // matrices are expected as [experts, inputs, outputs]; the stored shapes decide
};

// Does nothing where no stack is stored. Returns the names of the stacks of floats or of FP8 that it found.
std::vector<std::string> unstack_experts(TensorStore& tensors, const StackedExperts& stack);

// Corrects what a dialect has read of an expert in FP8 whose stack is transposed.
ModuleWeights read_down_columns(const TensorStore& tensors, const Module& module, ModuleWeights weights);

}  // namespace nybble
