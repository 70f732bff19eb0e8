#pragma once

// Other engines read quantized experts one by one, so the export writes a stack of floats as a gate_proj, an up_proj
// and a down_proj for each of its experts.

#include "checkpoint/export/spelling.h"

namespace nybble {

// Replaces each stack by a tensor for each of its matrices, and names `modules` to match.
void split_stacks(std::vector<Tensor>& shard, QuantizedModules& modules);

}  // namespace nybble
