// Small kernels that move or fill rows. Block x takes a row, and its threads stride over the columns.

#include "backends/cuda/device/bf16_strip.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void look_up(const DeviceStep step, const uint8_t* strips, int strip_bytes, const Matrix output) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const int token = resolve_token(step.tokens[blockIdx.x], step.sampled);
  const auto* strip = reinterpret_cast<const uint16_t*>(strips + static_cast<size_t>(token / kStripRows) * strip_bytes);
  for (int column = threadIdx.x; column < output.columns; column += kThreads) {
    output.row<float>(blockIdx.x)[column] = decode_bf16(strip[bf16_strip_index(token % kStripRows, column)]);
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

__global__ void narrow(const Matrix from, const Matrix to) {
  let_next_kernel_start();
  wait_for_last_kernel();
  for (int column = threadIdx.x; column < from.columns; column += kThreads)
    to.row<uint16_t>(blockIdx.x)[column] = to_bf16(from.row<float>(blockIdx.x)[column]);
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
                           const Matrix& output) {
  return launch(queue, look_up, step.rows, kThreads, 0, step, bf16_strips, strip_bytes, output);
}

cudaError_t launch_random_strips(const Queue& queue, uint8_t* weights, const WeightLayout& layout, int made,
                                 int strips) {
  return launch(queue, random_strips, strips - made, kThreads, 0, weights, layout, made);
}

cudaError_t launch_gather_outputs(const Queue& queue, const DeviceStep& step, const Matrix& from, const Matrix& to) {
  return launch(queue, gather_outputs, step.outputs, kThreads, 0, step, from, to);
}

cudaError_t launch_narrow(const Queue& queue, const Matrix& from, const Matrix& to, int rows) {
  return launch(queue, narrow, rows, kThreads, 0, from, to);
}

cudaError_t launch_gate(const Queue& queue, const Gating& gating, const Matrix& gate_up, const Matrix& output,
                        int rows) {
  return launch(queue, gate, rows, kThreads, 0, gating, gate_up, output);
}

}  // namespace nybble::cuda
