#pragma once

// The shapes that CUDA's kernels for sparse attention and recurrent layers take. The kernel table reads them too.

namespace nybble::cuda {

inline constexpr int kSparseGqaDim = 256;
inline constexpr int kPlainLatent = 512;  // the two widths of sparse MLA
inline constexpr int kLatentWithRope = 576;
inline constexpr int kMaxTurnedPairs = 32;  // of a head
inline constexpr int kMaxNormedHead = 512;

inline constexpr int kIndexDim = 128;
inline constexpr int kMaxIndexHeads = 64;

// A block of a recurrent layer takes a unit: some values of one head, with all its keys. The state of a unit is its
// matrix, [value][key], and then its own window of the convolution, each row of which is [keys | queries | values].
inline constexpr int kUnitKeys = 128;
inline constexpr int kUnitValues = 64;
inline constexpr int kUnitTaps = 4;
inline constexpr int kUnitChannels = 2 * kUnitKeys + kUnitValues;
inline constexpr int kUnitFloats = kUnitValues * kUnitKeys + (kUnitTaps - 1) * kUnitChannels;
// Of the logarithm of a token's decay in Kimi delta attention. A float must hold that of 16 tokens.
inline constexpr float kLeastKimiDecay = -5.4F;

}  // namespace nybble::cuda
