#pragma once

// What the host asks of the kernels for MLA's expanded form. Pointers are to device memory.

#include <cuda.h>

#include "backends/cuda/attention_launches.h"
#include "backends/cuda/expanded_mla_layout.h"

namespace nybble::cuda {

// Applies RoPE in place to the queries of some rows of the step, and leaves their pairs half a width apart.
cudaError_t launch_turn_queries(const Queue& queue, const AttentionArgs& args, const Matrix& queries, Range rows,
                                bool interleaved);
// Copies some keys of a sequence from their pages into dense rows of bf16. An FP8 cache's scale is left out.
cudaError_t launch_gather_latents(const Queue& queue, const AttentionArgs& args, const SequenceSpan& span, Range keys,
                                  uint16_t* latents);

// One chunk against one slab of its keys. Slabs start at multiples of kMlaTileRows and come in order. Each map has
// swizzled boxes of kMlaTileRows rows by 64 channels.
struct ExpandedMlaArgs {
  CUtensorMap queries;   // the chunk's
  CUtensorMap latents;   // the slab's, of which the rotary keys are read
  CUtensorMap expanded;  // the slab's, as [key][head][plain key | value]
  SequenceSpan span;
  Range keys;
  int heads = 0;
  float score_scale = 1;
  float value_scale = 1;
  float4* carried = nullptr;  // kMlaCarriedFloats for each head and tile
  Matrix output;
};
cudaError_t launch_expanded_mla(const Queue& queue, const ExpandedMlaArgs& args);

}  // namespace nybble::cuda
