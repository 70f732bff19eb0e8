#pragma once

// Runs of weights, which Hopper's copy engine brings to a stage in shared memory: the codes, and then the records.

#include "backends/cuda/device/hopper.cuh"
#include "backends/cuda/device/weight_traits.cuh"

namespace nybble::cuda {

template <typename Reader>
inline constexpr int kRunTiles = kRunBytes / Reader::kCodeBytes;  // divides kLeastSegmentTiles

// The whole warp calls this, for the run that starts at tile `first` of the strip at `strip_at`.
template <typename Reader>
NYBBLE_DEVICE void fetch_run(const WeightLayout& layout, const RunLayout& run, const uint8_t* weights,
                             uint32_t strip_at, int first, uint32_t stage, uint32_t barrier) {
  const int tiles = min(kRunTiles<Reader>, layout.tiles - first);
  const int code_bytes = tiles * Reader::kCodeBytes;
  const int record_bytes =
      Reader::kRecordBytes == 0 ? 0 : (((tiles - 1) >> run.record_shift) + 1) * layout.record_bytes;
  if (!is_elected()) return;
  arrive_expecting(barrier, code_bytes + record_bytes);
  stream_bulk(stage, weights + (strip_at + first * Reader::kCodeBytes), code_bytes, barrier);
  if constexpr (Reader::kRecordBytes > 0) {
    stream_bulk(stage + kRunTiles<Reader> * Reader::kCodeBytes,
                weights + (strip_at + layout.records_at + (first >> run.record_shift) * layout.record_bytes),
                record_bytes, barrier);
  }
}

// The codes of one tile of a stage, with the record of another.
template <typename Reader>
NYBBLE_DEVICE Reader read_tile(const WeightLayout& layout, const RunLayout& run, const uint8_t* stage, int tile,
                               int of_record, int lane) {
  Reader reader;
  reader.load(stage + tile * Reader::kCodeBytes,
              stage + kRunTiles<Reader> * Reader::kCodeBytes + (of_record >> run.record_shift) * layout.record_bytes,
              layout.zero_points, lane);
  return reader;
}

// Launches a product of which each multiprocessor takes one block.
template <typename Args>
cudaError_t launch_streaming(const Queue& queue, void (*kernel)(Args), dim3 grid, int threads, int shared_bytes,
                             const Args& args) {
  // Behind a small kernel two blocks could land on one multiprocessor, and take twice as long. Behind a product
  // that has kept them apart, there is room for just one block on each anyway.
  const int least_bytes = queue.ends_in_streaming ? 0 : kLoneBlockBytes;
  const cudaError_t status = launch(queue, kernel, grid, threads, std::max(least_bytes, shared_bytes), args);
  queue.ends_in_streaming = true;
  return status;
}

// The next kernel starts before the last has ended, unless that makes routes, which the next would take for old.
NYBBLE_DEVICE void let_next_kernel_start_early(const ProductArgs& product) {
  if (!product.routes_are_old) wait_for_last_kernel();
  let_next_kernel_start();
}

}  // namespace nybble::cuda
