#pragma once

// What the host needs to know of Hopper's GEMV, for a single token.

#include <optional>

#include "backends/cuda/launches.h"
#include "backends/cuda/prologue_launches.h"
#include "backends/cuda/warpgroup_tiles.h"

namespace nybble::cuda {

// Every block repeats the prologue, which for a longer input takes more time than a kernel of its own.
inline constexpr int kMaxFusedInputs = 8192;

// To E4M3 or int8, with a float scale and no zero point.
constexpr bool is_plain_byte(const ActivationRounding& rounding) {
  return (rounding.element == Element::kE4M3 || rounding.element == Element::kInt8) && rounding.stored_zero == 0 &&
         (rounding.rule == ScaleRule::kAbsMax || rounding.rule == ScaleRule::kStatic || has_step_scales(rounding));
}

// A plain prologue reads its inputs in order, and rounds them to an MX format, to NVFP4, to plain bytes or not at all.
constexpr bool is_plain(const PrologueArgs& args) {
  return args.of_experts == nullptr && args.constants.order == nullptr &&
         (!args.rounds || is_mx(args.rounding) || is_nvfp4(args.rounding) || is_plain_byte(args.rounding));
}

// Only batch invariance keeps to the segments.
template <Element kElement>
cudaError_t launch_gemv_of(const Queue& queue, const GemmArgs& args, const std::optional<PrologueArgs>& prologue,
                           const Segments& segments);

}  // namespace nybble::cuda
