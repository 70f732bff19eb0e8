#pragma once

// The limit of the RMS norm kernel, which its row of the kernel table states.

namespace nybble::cuda {

// What one block keeps in its registers.
inline constexpr int kMaxNormSize = 8192;

}  // namespace nybble::cuda
