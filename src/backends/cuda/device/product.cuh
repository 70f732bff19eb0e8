#pragma once

#include "backends/cuda/device/product_few_rows.cuh"
#include "backends/cuda/device/product_many_rows.cuh"

namespace nybble::cuda {

// The row count picks the regime; within it, the widest tile that still fills the GPU. The two regimes add in different
// orders, so batch invariance keeps to one.
template <Element kElement, Scaling kScaling>
cudaError_t launch_regime(const Queue& queue, const ProductArgs& args) {
  using Reader = TileReader<kElement, kScaling>;
  const auto fills = [&](int rows_a_block, int tokens_a_block) {
    return 4 * ceil_div(args.outputs, rows_a_block) * ceil_div(args.rows, tokens_a_block) >= 3 * queue.multiprocessors;
  };
  if (queue.batch_invariant || args.rows > 128 || (args.rows > 32 && fills(128, 64))) {
    if (args.rows > 64 && fills(256, 128)) return launch_many_rows<Reader, 4>(queue, args);
    return launch_many_rows<Reader, 2>(queue, args);
  }
  if (args.rows > 8) {
    if constexpr (Reader::kBits < 8) {
      if (fills(64, 16)) return launch_few_rows<Reader, 4, 1, 16>(queue, args);
    }
    return launch_few_rows<Reader, 2, 1, 16>(queue, args);
  }
  if (args.rows > 2) return launch_few_rows<Reader, 2, (Reader::kBits < 8 ? 2 : 1), 8>(queue, args);
  return launch_few_rows<Reader, 1, (Reader::kRecordBytes > 128 ? 2 : 16 / Reader::kBits), 2>(queue, args);
}

template <Element kElement, size_t kRow = 0>
cudaError_t launch_listed(const Queue& queue, const ProductArgs& args) {
  if constexpr (kRow == kDecoders.size()) {
    return cudaErrorInvalidValue;
  } else {
    constexpr Decoder kDecoder = kDecoders[kRow];
    if constexpr (kDecoder.element == kElement) {
      if (args.layout.scaling == kDecoder.scaling) return launch_regime<kElement, kDecoder.scaling>(queue, args);
    }
    return launch_listed<kElement, kRow + 1>(queue, args);
  }
}

template <Element kElement>
cudaError_t launch_product_of(const Queue& queue, const ProductArgs& args) {
  return launch_listed<kElement>(queue, args);
}

}  // namespace nybble::cuda
