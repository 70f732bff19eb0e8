#pragma once

// The row of the kernel table for RMS norms, which the table, the back end and the kernel all know.

#include <string_view>

namespace nybble::cuda {

inline constexpr std::string_view kNormKernel = "cuda_rms_norm";
// What one block keeps in its registers.
inline constexpr int kMaxNormSize = 8192;

}  // namespace nybble::cuda
