// The elementwise ops on a residual of four streams. A thread takes eight channels of all four, in loads of 16 bytes
// that are all in flight at once. Latency bounds a few rows, and memory many.

#include "backends/cuda/device/input_chunks.cuh"
#include "backends/cuda/hyper_launches.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 64;
constexpr int kCount = 4;

NYBBLE_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

NYBBLE_DEVICE float logit_at(const Matrix& logits, int stream) {
  return logits.type == Element::kF32 ? logits.row<float>(blockIdx.x)[stream]
                                      : decode_bf16(logits.row<uint16_t>(blockIdx.x)[stream]);
}

// Returns the thread's first channel, once the last kernel has ended.
NYBBLE_DEVICE int start() {
  let_next_kernel_start();
  wait_for_last_kernel();
  return (blockIdx.y * kThreads + threadIdx.x) * kChunk;
}

template <bool kGatesChannels>
__global__ void __launch_bounds__(kThreads) read_streams(const __grid_constant__ StreamReadArgs args) {
  const int size = args.output.columns;
  const int first = start();
  if (first >= size) return;
  PendingChunk streams[kCount];
  PendingChunk gates[kCount];
  float logits[kCount] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    streams[i] = PendingChunk(args.streams, blockIdx.x, i * size + first);
    if (kGatesChannels) gates[i] = PendingChunk(args.logits, blockIdx.x, i * size + first);
    if (!kGatesChannels) logits[i] = fmaf(args.scale, logit_at(args.logits, i), args.biases[i]);
  }
  Chunk sum = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Chunk stream = streams[i].values(args.streams);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const float weight =
          kGatesChannels ? sigmoid(gates[i].values(args.logits).values[j]) / kCount : sigmoid(logits[i]) + args.epsilon;
      sum.values[j] = fmaf(weight, stream.values[j], sum.values[j]);
    }
  }
  store_chunk(args.output, blockIdx.x, first, sum);
}

__global__ void __launch_bounds__(kThreads)
    gated_write(const Matrix result, const Matrix logits, const Matrix streams) {
  const int first = start();
  if (first >= result.columns) return;
  const PendingChunk term(result, blockIdx.x, first);
  PendingChunk before[kCount];
  float own[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    before[i] = PendingChunk(streams, blockIdx.x, i * result.columns + first);
    own[i] = logit_at(logits, i);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    Chunk sum = before[i].values(streams);
#pragma unroll
    for (int j = 0; j < kChunk; ++j)
      sum.values[j] = fmaf(2 * sigmoid(own[i]), term.values(result).values[j], sum.values[j]);
    store_chunk(streams, blockIdx.x, i * result.columns + first, sum);
  }
}

dim3 blocks_for(int rows, int channels) { return dim3(rows, ceil_div(channels, kThreads * kChunk)); }

}  // namespace

cudaError_t launch_stream_read(const Queue& queue, const StreamReadArgs& args, int rows) {
  return launch(queue, args.logits.columns == kCount ? read_streams<false> : read_streams<true>,
                blocks_for(rows, args.output.columns), kThreads, 0, args);
}

cudaError_t launch_gated_write(const Queue& queue, const Matrix& result, const Matrix& logits, const Matrix& streams,
                               int rows) {
  return launch(queue, gated_write, blocks_for(rows, result.columns), kThreads, 0, result, logits, streams);
}

}  // namespace nybble::cuda
