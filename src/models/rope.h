#pragma once

#include "base/json.h"
#include "ops/attention.h"

namespace nybble {

struct RopeConfig {
  Rope rope;
  int max_context = 0;  // YaRN may stretch it past max_position_embeddings
};

// Plain, linear, llama3 or YaRN, as transformers 4 or 5 spells it.
RopeConfig read_rope(const Setting& config, int head_dim);

}  // namespace nybble
