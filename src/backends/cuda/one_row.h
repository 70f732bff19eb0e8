#pragma once

// What the host needs to know of Hopper's product for a single token.

#include <bit>
#include <optional>

#include "backends/cuda/launches.h"

namespace nybble::cuda {

// The input stays in shared memory, and a shift finds a tile's record.
constexpr bool fits_one_row(const WeightLayout& layout) {
  return layout.tiles <= 1024 &&
         (layout.tiles_per_record == layout.tiles || std::has_single_bit<unsigned>(layout.tiles_per_record));
}

inline constexpr int kChunk = 8;  // the inputs that a thread of a prologue takes
// Every block repeats the prologue, which for a longer input takes more time than a kernel of its own.
inline constexpr int kMostFusedInputs = 8192;

// A plain prologue reads its inputs in order, and rounds them to an MX format or not at all.
constexpr bool is_plain(const PrologueArgs& args) {
  return args.of_experts == nullptr && args.constants.order == nullptr && (!args.rounds || is_mx(args.rounding));
}

template <Element kElement>
cudaError_t launch_one_row_of(const Queue& queue, const ProductArgs& args, const std::optional<PrologueArgs>& prologue);

}  // namespace nybble::cuda
