#pragma once

// Reads the rotary position embedding (RoPE) that a config describes, for the Decoder.

#include <optional>

#include "base/json.h"
#include "ops/attention.h"
#include "ops/query_scale/query_scale.h"

namespace nybble {

struct RopeConfig {
  Rope rope;
  float score_factor = 1;  // what YaRN adds to MLA, over all its channels
  int max_context = 0;     // YaRN may stretch it past max_position_embeddings
  QueryScale query_scale;  // Mistral's, which its configs keep among RoPE's parameters
};

struct RopeUse {
  int head_dim = 0;
  std::optional<int> max_model_len;  // which chooses LongRoPE's factors
  bool scales_queries = false;       // the family applies llama_4_scaling_beta
};

// Plain, linear, llama3, YaRN or LongRoPE, as transformers 4 or 5 spells it. `defaults` are the family's.
RopeConfig read_rope(const Setting& config, const Setting& defaults, const RopeUse& use);
// Gemma's, whose rope_parameters have an object for each layer type, and may be proportional. In its older spelling,
// rope_theta and rope_scaling are those of full attention, and rope_local_base_freq is the theta of sliding attention.
RopeConfig read_rope_of_layer_type(const Setting& config, const Setting& defaults, bool slides, const RopeUse& use);

}  // namespace nybble
