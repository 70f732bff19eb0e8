#pragma once

// What the host asks of the kernels for a gated delta net. Pointers are to device memory.

#include "backends/cuda/delta_net_layout.h"
#include "backends/cuda/launches.h"
#include "ops/sequence_span.h"

namespace nybble::cuda {

// The recurrent side of a step.
struct DeltaStep {
  int sequences = 0;
  int max_stepped_rows = 0;  // of a sequence that is not cut into chunks
  int chunk_count = 0;
  int run_count = 0;
  const SequenceSpan* spans = nullptr;
  const int32_t* loaded_slots = nullptr;
  const int32_t* stored_slots = nullptr;
  const DeltaChunk* chunks = nullptr;
  const DeltaRun* runs = nullptr;
};

struct DeltaNetArgs {
  int key_heads = 0;
  int value_heads = 0;
  const float4* taps = nullptr;  // one a channel
  const float* rates = nullptr;  // and then the time biases
  const float* norm_weight = nullptr;
  float length_epsilon = 0;
  float norm_epsilon = 0;
  bool has_sigmoid = false;  // as the gate of the norm, in place of SiLU
  float* state = nullptr;

  DeltaStep step;
  int rows = 0;
  // All of bf16.
  Matrix qkv;
  Matrix gates;
  Matrix norm_gates;
  Matrix output;
  // Scratch for chunks.
  Matrix mixed;                    // q, k and v after the convolution
  DeltaRecord* records = nullptr;  // [value head, row]
};

// The first takes the sequences that have no chunks, and the second the others.
cudaError_t launch_delta_steps(const Queue& queue, const DeltaNetArgs& args);
cudaError_t launch_delta_chunks(const Queue& queue, const DeltaNetArgs& args);

}  // namespace nybble::cuda
