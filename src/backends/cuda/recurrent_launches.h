#pragma once

// What the host asks of the kernels for Mamba-2 and Kimi delta attention, each with its convolution. op_limits.h has
// their units. Mamba's B is a key, its C a query and its x a value. Pointers are to device memory.

#include "backends/cuda/delta_net_launches.h"
#include "backends/cuda/op_limits.h"

namespace nybble::cuda {

struct RecurrentArgs {
  int units = 0;
  int units_of_head = 1;
  int units_of_group = 1;  // which share keys and queries
  // The first column of each in the convolution's input.
  int keys_at = 0;
  int queries_at = 0;
  int values_at = 0;
  const float4* taps = nullptr;        // one a column
  const float* conv_biases = nullptr;  // may be null
  const float* constants = nullptr;    // those of the op after the convolution
  float least = 0;                     // of Mamba's time step, or of the logarithm of Kimi's decay
  float most = 0;
  float epsilon = 0;
  float* state = nullptr;

  DeltaStep step;
  // All of bf16, but for Mamba's output.
  Matrix input;
  Matrix gates;     // Mamba's z, or Kimi's forget gates
  Matrix of_heads;  // Mamba's time steps, or Kimi's b
  Matrix output;
};

// Of each two, the first takes the sequences that have no chunks, and the second the others.
cudaError_t launch_mamba_steps(const Queue& queue, const RecurrentArgs& args, int rows);
cudaError_t launch_mamba_chunks(const Queue& queue, const RecurrentArgs& args);
cudaError_t launch_kimi_steps(const Queue& queue, const RecurrentArgs& args, int rows);
cudaError_t launch_kimi_chunks(const Queue& queue, const RecurrentArgs& args);

}  // namespace nybble::cuda
