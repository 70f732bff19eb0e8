#pragma once

// What InputStage asks of the kernels that prepare a GEMM's input. Pointers are to device memory.

#include "backends/cuda/queue.h"
#include "backends/cuda/weight_layout.h"
#include "ops/matrix.h"

namespace nybble::cuda {

inline constexpr int kChunk = 8;  // the inputs that a thread of a prologue takes
inline constexpr int kWidestSylvester = 256;

// What may differ between the experts of a grouped GEMM.
struct InputConstants {
  const int32_t* order = nullptr;
  const float* gains = nullptr;
  const float* matrix = nullptr;  // a rotation's dense factor
  float rotation_factor = 1;
  float stored_scale = 1;
  int stored_zero = 0;
};

// Gathers, normalises, multiplies by the gains, rotates and rounds. The output is padded with zeros to its stride.
// A stored scale is left out of it, and so is one for the whole token, which goes to `token_scales`.
// An output of 8 bits or 4 has those scales or else `group_scales`, and the two halves of every 16 inputs alternate.
struct PrologueArgs {
  Matrix input;
  Matrix output;
  InputConstants constants;
  // If set, each row is a pair, and takes the constants of its expert.
  const InputConstants* of_experts = nullptr;
  const int32_t* choices = nullptr;
  int rows_an_input = 1;
  bool normalizes = false;
  float epsilon = 0;
  int sylvester = 1;
  bool rounds = false;
  ActivationRounding rounding;  // groups are powers of two from 8 to 256
  float* token_scales = nullptr;
  float* group_scales = nullptr;  // [group][row]
  int group_scales_stride = 0;
  // The last kernel is a router, which lets this one start only once the input is ready. A plain prologue needs no
  // routes, and so runs beside it.
  bool is_beside_last = false;
};

// Whether a group of `group_scales` is a tile, whose word has the scale of each block of MX or NVFP4 as a byte.
constexpr bool has_block_scales(const PrologueArgs& args) {
  return args.group_scales != nullptr && args.rounding.group < kTileInputs;
}

cudaError_t launch_prologue(const Queue& queue, const PrologueArgs& args, int rows);

// Multiplies the fp32 output of a prologue by its rotation's dense factor, each entry of which stands for a run of
// inputs.
cudaError_t launch_mix(const Queue& queue, const PrologueArgs& before, const Matrix& to, int dense, int rows);

}  // namespace nybble::cuda
