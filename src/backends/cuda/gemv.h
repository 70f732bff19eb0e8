#pragma once

// What the host needs to know of Hopper's GEMV, for a single token.

#include <optional>

#include "backends/cuda/launches.h"
#include "backends/cuda/warpgroup_tiles.h"

namespace nybble::cuda {

inline constexpr int kChunk = 8;  // the inputs that a thread of a prologue takes
// Every block repeats the prologue, which for a longer input takes more time than a kernel of its own.
inline constexpr int kMaxFusedInputs = 8192;

// A plain prologue reads its inputs in order, and rounds them to an MX format or not at all.
constexpr bool is_plain(const PrologueArgs& args) {
  return args.of_experts == nullptr && args.constants.order == nullptr && (!args.rounds || is_mx(args.rounding));
}

// Only batch invariance keeps to the segments.
template <Element kElement>
cudaError_t launch_gemv_of(const Queue& queue, const GemmArgs& args, const std::optional<PrologueArgs>& prologue,
                           const Segments& segments);

}  // namespace nybble::cuda
