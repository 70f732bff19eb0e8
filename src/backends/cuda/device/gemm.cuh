#pragma once

// Picks the tile of the mma GEMM from the count of rows, and launches the kernel for few rows or for many. The build
// instantiates it in one source file for each weight element, so that those compile side by side.

#include "backends/cuda/device/gemm_few_rows.cuh"
#include "backends/cuda/device/gemm_many_rows.cuh"

namespace nybble::cuda {

// The rows that a block of a single layer takes: the row count picks the regime, and within it the widest tile that
// still fills the GPU. The two regimes add in different orders, so batch invariance keeps to one.
inline int rows_a_block(const Queue& queue, const GemmArgs& args) {
  const auto fills = [&](int outputs, int rows) {
    return 4 * ceil_div(args.outputs, outputs) * ceil_div(args.rows, rows) >= 3 * queue.multiprocessors;
  };
  if (queue.batch_invariant || args.rows > 128 || (args.rows > 32 && fills(128, 64)))
    return args.rows > 64 && fills(256, 128) ? 128 : 64;
  // The tile for two tokens is one strip wide, which cuts a wide layer into too many short blocks.
  if (args.rows == 2 && fills(64, 8)) return 8;
  return args.rows > 8 ? 16 : (args.rows > 2 ? 8 : 2);
}

template <typename Reader>
cudaError_t launch_regime(const Queue& queue, const GemmArgs& args) {
  const bool routed = args.routes.tiles != nullptr;
  const int rows = routed ? args.routes.tile_rows : rows_a_block(queue, args);
  if (rows == 128) return launch_many_rows<Reader, 4>(queue, args);
  if (rows == 64) return launch_many_rows<Reader, 2>(queue, args);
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
