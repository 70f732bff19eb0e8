#pragma once

// The running step in device memory. StepUpload fills it in, and kernels get it by value.

#include "ops/sampling.h"
#include "ops/sequence_span.h"

namespace nybble::cuda {

inline constexpr int kQueryTileRows = 64;

// Up to kQueryTileRows rows of one sequence.
struct QueryTile {
  int32_t sequence;
  int32_t first;  // counted from the sequence's first row
};

// A Step, as the kernels read it.
struct DeviceStep {
  int rows = 0;
  int outputs = 0;
  int query_tiles = 0;
  int decoding = 0;  // rows that attend alone, whose tiles follow the others
  bool penalizes = false;
  bool filters = false;
  bool reports = false;
  const SamplingRow* sampling = nullptr;
  const SequenceSpan* sequences = nullptr;
  const int32_t* tokens = nullptr;
  const int32_t* sequence_of_row = nullptr;
  const QueryTile* tiles = nullptr;
  const int32_t* pages = nullptr;
  const int32_t* rope_positions = nullptr;  // three a row; null where all are the rows' places in the cache
  SeenToken* seen = nullptr;
  const uint32_t* masks = nullptr;
  TokenScores* scores = nullptr;
  int32_t* sampled = nullptr;  // holds the last step's tokens until this one samples
};

}  // namespace nybble::cuda
