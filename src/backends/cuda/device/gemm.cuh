#pragma once

// Picks the tile of the mma GEMM from the count of rows, and launches the kernel for few rows or for many. The build
// instantiates it in one source file for each weight element, so that those compile side by side.

#include "backends/cuda/device/gemm_few_rows.cuh"
#include "backends/cuda/device/gemm_many_rows.cuh"

namespace nybble::cuda {

template <typename Reader>
cudaError_t launch_regime(const Queue& queue, const GemmArgs& args) {
  const bool routed = args.routes.tiles != nullptr;
  if (takes_many_rows(queue, args)) return launch_many_rows<Bf16Mma<Reader>>(queue, args);
  const int rows = rows_a_block(queue, args);
  if (rows == 16) {
    if constexpr (Reader::kBits < 8) {
      const bool fills = 3 * ceil_div(args.outputs, 64) * ceil_div(args.rows, 16) >= 2 * queue.multiprocessors;
      if (routed || fills || split_bits(queue, args, 4, 16) > 0) return launch_few_rows<Reader, 4, 1, 16>(queue, args);
    }
    return launch_few_rows<Reader, 2, 1, 16>(queue, args);
  }
  if (rows == 8) return launch_few_rows<Reader, 2, (Reader::kBits < 8 ? 2 : 1), 8>(queue, args);
  return launch_few_rows<Reader, 1, (Reader::kRecordBytes > 128 ? 2 : 16 / Reader::kBits), 2>(queue, args);
}

template <Element kElement>
cudaError_t launch_gemm_of(const Queue& queue, const GemmArgs& args) {
  return with_reader<kElement>(args.layout, [&]<typename Reader>() { return launch_regime<Reader>(queue, args); });
}

}  // namespace nybble::cuda
