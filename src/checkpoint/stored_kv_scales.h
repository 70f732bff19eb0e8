#pragma once

// Finds the scales of an FP8 KV cache under the names that producers give them, for Checkpoint.

#include <string>

#include "checkpoint/tensor_store.h"
#include "formats/kv_scales.h"

namespace nybble {

// Also true of zero points, and of the scales of queries and attention weights.
bool is_kv_scale(const std::string& name);

// Those of an attention module, 1 where none is stored. A latent cache takes the scale of the keys for both.
KvScales take_kv_scales(TensorStore& tensors, const std::string& attention, bool latent);

}  // namespace nybble
