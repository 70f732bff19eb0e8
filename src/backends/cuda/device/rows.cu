// Small kernels that move or fill rows. Block x takes a row, and its threads stride over the columns. They are the
// embedding look-up, the making of dummy weights, and the ordered sum of an all-reduce. Memory bounds them.

#include "backends/cuda/device/bf16_strip.cuh"
#include "backends/cuda/device_step.h"
#include "backends/cuda/launches.h"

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

// A thread takes one sum.
__global__ void add_in_order(const float* terms, int count, int size, float* sums) {
  wait_for_last_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= size) return;
  float sum = terms[index];
  for (int other = 1; other < count; ++other) sum += terms[other * size + index];
  sums[index] = sum;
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

cudaError_t launch_add_in_order(const Queue& queue, const float* terms, int count, int size, float* sums) {
  return launch(queue, add_in_order, ceil_div(size, kThreads), kThreads, 0, terms, count, size, sums);
}

}  // namespace nybble::cuda
