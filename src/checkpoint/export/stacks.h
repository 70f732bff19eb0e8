#pragma once

// Other engines read quantized experts one by one, so the export writes a stack of floats as a gate_proj, an up_proj
// and a down_proj for each of its experts. They take gpt-oss's only stacked, and in MXFP4.

#include "checkpoint/export/spelling.h"

namespace nybble {

// How many experts a layer has, if they are stacked as gpt-oss's are, or else 0.
int count_stacked_experts(const TensorStore& tensors);

// Replaces each stack by a tensor for each of its matrices, and names `modules` to match. A stack of gpt-oss's becomes
// one module instead, with the rows of all its experts.
void split_stacks(std::vector<Tensor>& shard, QuantizedModules& modules, const Additions& additions);

}  // namespace nybble
