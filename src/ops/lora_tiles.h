#pragma once

// The sizes that LoRA's host code and GPU kernels share. The two portable kernels have their twins.

namespace nybble {

inline constexpr int kLoraRankUnit = 16;
inline constexpr int kLoraSplit = 2048;
inline constexpr int kLoraTileRows = 4;
inline constexpr int kLoraTileWords = 3 + kLoraTileRows;

}  // namespace nybble
