// Norm and activation rounding. A thread takes eight consecutive inputs, so a group is a run of lanes. Where a
// statistic of the whole row is needed, one block takes the row; otherwise blocks split it.

#include <algorithm>

#include "backends/cuda/device/primitives.cuh"

namespace nybble::cuda {
namespace {

constexpr int kChunk = 8;

struct Chunk {
  float values[kChunk];
};

// Zeros past the end of the row.
NYBBLE_DEVICE Chunk load_chunk(const Matrix& matrix, int row, int first) {
  Chunk chunk = {};
  if (first >= matrix.columns) return chunk;
  if (matrix.type == Element::kF32) {
    const auto* vectors = reinterpret_cast<const float4*>(matrix.row<float>(row) + first);
    const float4 low = vectors[0];
    const float4 high = vectors[1];
    chunk = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  } else {
    const uint4 vector = *reinterpret_cast<const uint4*>(matrix.row<uint16_t>(row) + first);
    const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      chunk.values[i] = bits_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
  }
#pragma unroll
  for (int i = 1; i < kChunk; ++i) chunk.values[i] = first + i < matrix.columns ? chunk.values[i] : 0;
  return chunk;
}

NYBBLE_DEVICE Chunk load_norm_weights(const PrologueArgs& args, int first) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    chunk.values[i] =
        args.norm_weight != nullptr && first + i < args.input.columns ? __ldg(args.norm_weight + first + i) : 1;
  }
  return chunk;
}

NYBBLE_DEVICE uint32_t largest_bits(const Chunk& chunk) {
  float largest = 0;
#pragma unroll
  for (const float value : chunk.values) largest = larger_magnitude(largest, value);
  return float_bits(largest);
}

__global__ void __launch_bounds__(1024) prologue(const PrologueArgs args) {
  const int row = blockIdx.x;
  const int own = (blockIdx.y * blockDim.x + threadIdx.x) * kChunk;
  const int stride = gridDim.y * blockDim.x * kChunk;
  // Whole warps stay in the loops, since they shuffle.
  const int end = round_up(args.input.columns, kWarp * kChunk);
  let_next_kernel_start();
  const Chunk own_weights = load_norm_weights(args, own);
  wait_for_last_kernel();
  // Most rows have one chunk a thread, which is read once.
  const Chunk own_inputs = load_chunk(args.input, row, own);
  const auto inputs_at = [&](int first) { return first == own ? own_inputs : load_chunk(args.input, row, first); };

  float inverse_norm = 1;
  if (args.norm_weight != nullptr) {
    float squares = 0;
    for (int first = own; first < end; first += stride) {
      const Chunk chunk = inputs_at(first);
#pragma unroll
      for (const float value : chunk.values) squares += value * value;
    }
    inverse_norm = rsqrtf(reduce_block(squares, 0.0F, Add()) / args.input.columns + args.epsilon);
  }
  const auto normed_at = [&](int first) {
    Chunk chunk = inputs_at(first);
    const Chunk weights = first == own ? own_weights : load_norm_weights(args, first);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.values[i] = chunk.values[i] * inverse_norm * weights.values[i];
    return chunk;
  };

  const ActivationRounding rounding = args.rounding;
  float scale = 1;
  if (args.token_scales != nullptr) {
    uint32_t largest = 0;
    for (int first = own; first < end; first += stride) largest = max(largest, largest_bits(normed_at(first)));
    scale = rounding.scale(bits_float(reduce_block(largest, 0U, Larger())));
    if (threadIdx.x == 0) args.token_scales[row] = scale;
  }

  for (int first = own; first < end; first += stride) {
    Chunk chunk = normed_at(first);
    if (args.rounds) {
      if (rounding.group > 0)
        scale = rounding.scale(bits_float(reduce_lanes(largest_bits(chunk), rounding.group / kChunk, Larger())));
#pragma unroll
      for (float& value : chunk.values) value = rounding.quantize(value / scale) * (rounding.group > 0 ? scale : 1);
    }
    if (first >= args.output.stride) continue;
    const float* v = chunk.values;
    *reinterpret_cast<uint4*>(args.output.row<uint16_t>(row) + first) = {make_pair(v[0], v[1]), make_pair(v[2], v[3]),
                                                                         make_pair(v[4], v[5]), make_pair(v[6], v[7])};
  }
}

}  // namespace

cudaError_t launch_prologue(const Queue& queue, const PrologueArgs& args, int rows) {
  const bool whole_rows = args.norm_weight != nullptr || args.token_scales != nullptr;
  const int chunks = args.output.stride / kChunk;
  const int threads = std::min(whole_rows ? 1024 : 128, round_up(chunks, kWarp));
  return launch(queue, prologue, dim3(rows, whole_rows ? 1 : ceil_div(chunks, threads)), threads, 0, args);
}

}  // namespace nybble::cuda
