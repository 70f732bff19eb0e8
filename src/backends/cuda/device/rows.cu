// Small kernels that move or fill rows. Block x takes a row, and its threads stride over the columns.

#include "backends/cuda/device/bf16_strip.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void look_up(const DeviceStep step, const uint8_t* strips, int strip_bytes, Range tokens,
                        const Matrix output) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const int token = resolve_token(step.tokens[blockIdx.x], step.sampled) - tokens.begin;
  const bool stored = token >= 0 && token < tokens.size();
  const auto* strip = reinterpret_cast<const uint16_t*>(strips + static_cast<size_t>(token / kStripRows) * strip_bytes);
  for (int column = threadIdx.x; column < output.columns; column += kThreads) {
    output.row<float>(blockIdx.x)[column] =
        stored ? decode_bf16(strip[bf16_strip_index(token % kStripRows, column)]) : 0;
  }
}

__global__ void random_strips(uint8_t* weights, const WeightLayout layout, int made) {
  wait_for_last_kernel();
  const auto words_of = [&](size_t strip) { return reinterpret_cast<uint32_t*>(weights + strip * layout.strip_bytes); };
  const int strip = made + blockIdx.x;
  const uint32_t code_words = layout.records_at / 4;
  for (uint32_t word = threadIdx.x; word < layout.strip_bytes / 4; word += kThreads) {
    const auto drawn = static_cast<uint32_t>(random_bits(mix_bits(strip), word));
    words_of(strip)[word] = words_of(strip % made)[word < code_words ? drawn % code_words : word];
  }
}

__global__ void gather_outputs(const DeviceStep step, const Matrix from, const Matrix to) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const float* row = from.row<float>(step.output_rows[blockIdx.x]);
  for (int column = threadIdx.x; column < from.columns; column += kThreads)
    to.row<float>(blockIdx.x)[column] = row[column];
}

__global__ void copy(const Matrix from, const Matrix to, const float* norm, float epsilon) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const auto value_at = [&](int column) {
    return from.type == Element::kF32 ? from.row<float>(blockIdx.x)[column]
                                      : decode_bf16(from.row<uint16_t>(blockIdx.x)[column]);
  };
  float factor = 1;
  if (norm != nullptr) {
    float squares = 0;
#pragma unroll 8
    for (int column = threadIdx.x; column < from.columns; column += kThreads)
      squares = fmaf(value_at(column), value_at(column), squares);
    factor = rsqrtf(reduce_block(squares, 0.0F, Add()) / from.columns + epsilon);
  }
  for (int column = threadIdx.x; column < from.columns; column += kThreads) {
    const float value = value_at(column) * (norm != nullptr ? factor * norm[column] : 1);
    if (to.type == Element::kF32) to.row<float>(blockIdx.x)[column] = value;
    if (to.type != Element::kF32) to.row<uint16_t>(blockIdx.x)[column] = to_bf16(value);
  }
}

// Blocks in y share a row.
__global__ void clear(const Matrix matrix) {
  let_next_kernel_start();
  wait_for_last_kernel();
  for (int column = blockIdx.y * kThreads + threadIdx.x; column < matrix.columns; column += gridDim.y * kThreads) {
    if (matrix.type == Element::kF32) matrix.row<float>(blockIdx.x)[column] = 0;
    if (matrix.type != Element::kF32) matrix.row<uint16_t>(blockIdx.x)[column] = 0;
  }
}

// A thread takes one sum.
__global__ void add_in_order(const float* terms, int count, int size, float* sums) {
  wait_for_last_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= size) return;
  float sum = terms[index];
  for (int other = 1; other < count; ++other) sum += terms[other * size + index];
  sums[index] = sum;
}

__global__ void gate(const Gating gating, const Matrix gate_up, const Matrix output) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const uint16_t* row = gate_up.row<uint16_t>(blockIdx.x);
  for (int column = threadIdx.x; column < output.columns; column += kThreads) {
    output.row<uint16_t>(blockIdx.x)[column] =
        to_bf16(gated(gating, decode_bf16(row[column]), decode_bf16(row[output.columns + column])));
  }
}

}  // namespace

cudaError_t launch_look_up(const Queue& queue, const DeviceStep& step, const uint8_t* bf16_strips, int strip_bytes,
                           Range tokens, const Matrix& output) {
  return launch(queue, look_up, step.rows, kThreads, 0, step, bf16_strips, strip_bytes, tokens, output);
}

cudaError_t launch_random_strips(const Queue& queue, uint8_t* weights, const WeightLayout& layout, int made,
                                 int strips) {
  return launch(queue, random_strips, strips - made, kThreads, 0, weights, layout, made);
}

cudaError_t launch_gather_outputs(const Queue& queue, const DeviceStep& step, const Matrix& from, const Matrix& to) {
  return launch(queue, gather_outputs, step.outputs, kThreads, 0, step, from, to);
}

cudaError_t launch_copy(const Queue& queue, const Matrix& from, const Matrix& to, int rows, const float* norm,
                        float epsilon) {
  return launch(queue, copy, rows, kThreads, 0, from, to, norm, epsilon);
}

cudaError_t launch_clear(const Queue& queue, const Matrix& matrix, int rows) {
  if (matrix.columns == 0) return cudaSuccess;
  return launch(queue, clear, dim3(rows, ceil_div(matrix.columns, 16 * kThreads)), kThreads, 0, matrix);
}

cudaError_t launch_add_in_order(const Queue& queue, const float* terms, int count, int size, float* sums) {
  return launch(queue, add_in_order, ceil_div(size, kThreads), kThreads, 0, terms, count, size, sums);
}

cudaError_t launch_gate(const Queue& queue, const Gating& gating, const Matrix& gate_up, const Matrix& output,
                        int rows) {
  return launch(queue, gate, rows, kThreads, 0, gating, gate_up, output);
}

}  // namespace nybble::cuda
