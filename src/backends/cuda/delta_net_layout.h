#pragma once

// The shapes that CUDA's kernels for a gated delta net take, and how a step's rows are shared out among them. The
// kernel table, the host's side and the kernels all read it.

#include <cstdint>

namespace nybble::cuda {

inline constexpr int kDeltaDim = 128;  // of keys and of values
inline constexpr int kDeltaTaps = 4;
// A value head's state is its matrix, transposed and in the order in which a warp holds the sums of tensor cores, and
// then the window of the convolution, each row of which is a token's [q | k | v].
inline constexpr int kDeltaChannels = 3 * kDeltaDim;
inline constexpr int kDeltaMatrixFloats = kDeltaDim * kDeltaDim;
inline constexpr int kDeltaHeadFloats = kDeltaMatrixFloats + (kDeltaTaps - 1) * kDeltaChannels;

// A sequence with more rows than this, and than a token with its drafts, is cut into chunks for the tensor cores.
inline constexpr int kMaxSteppedRows = 16;
inline constexpr int kDeltaChunkRows = 32;

// It ends at the next position that is a multiple of kDeltaChunkRows, or sooner at a row whose state is stored.
struct alignas(16) DeltaChunk {
  int32_t first_row;
  int32_t rows;
  int32_t stored_slot;
  int32_t sequence;
};

// The chunks of one sequence.
struct DeltaRun {
  int32_t first_chunk;
  int32_t chunks;
};

// What chunks are worked out to before the state is known, for each row and value head.
struct alignas(16) DeltaRecord {
  uint16_t corrections[kDeltaChunkRows];  // its row of T, in bf16
  uint16_t scores[kDeltaChunkRows];       // and of P
  float kept;                             // the decay from the chunk's start through this row
  float lasting;                          // and from after this row through the chunk's last
};

}  // namespace nybble::cuda
