#pragma once

// How the kernels of ops with a cache find its rows, and RoPE as they apply it.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/sparse_launches.h"

namespace nybble::cuda {

// The cache as one row of the step sees it. Making one reads only the step, so it need not wait for the last kernel.
class RowsCache {
 public:
  NYBBLE_DEVICE RowsCache(const CacheArgs& args, int row) : args_(args), row_(row) {
    const SequenceSpan span = args.sequences[args.sequence_of_row[row]];
    position = span.first_position + row - span.first_row;
    first_fresh_ = args.is_filled ? INT32_MAX : span.first_position;
    table_ = args.pages + span.page_table(args.kv_kind);
  }

  // Those that the row may see.
  NYBBLE_DEVICE int entries() const { return (position + 1) / args_.entry_tokens; }

  // A row of the cache, or below 0 one of the input.
  NYBBLE_DEVICE int place_of(int entry) const {
    const int last = (entry + 1) * args_.entry_tokens - 1;
    return last >= first_fresh_ ? -1 - (row_ + last - position) : cache_row(last);
  }

  NYBBLE_DEVICE const uint16_t* at(int place) const {
    return place < 0 ? args_.fresh.row<uint16_t>(-1 - place) : cached(place);
  }

  // As the block's first `threads`.
  NYBBLE_DEVICE void store_own(int threads = blockDim.x) const {
    if (args_.is_filled || (position + 1) % args_.entry_tokens != 0) return;
    const auto* from = reinterpret_cast<const uint4*>(args_.fresh.row<uint16_t>(row_));
    auto* to = reinterpret_cast<uint4*>(cached(cache_row(position)));
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < args_.fresh.columns / 8; chunk += threads) to[chunk] = from[chunk];
  }

  int position;

 private:
  NYBBLE_DEVICE int cache_row(unsigned token) const {
    return table_[token / kPageTokens] * args_.page_entries + token % kPageTokens * args_.page_entries / kPageTokens;
  }
  NYBBLE_DEVICE uint16_t* cached(int row) const { return args_.rows + static_cast<size_t>(row) * args_.fresh.columns; }

  const CacheArgs& args_;
  int row_;
  int first_fresh_;
  const int32_t* table_;
};

// How many entries a row's list has. Without a list it sees the last so many.
NYBBLE_DEVICE int candidates_of(const SparseMlaArgs& args, const RowsCache& cache) {
  if (args.listed.data != nullptr) return args.listed.columns;
  return args.window > 0 ? min(args.window, cache.entries()) : cache.entries();
}

// The cosine and the sine, each times the factor.
NYBBLE_DEVICE float2 turn_of(const TurnArgs& turn, int position, int pair) {
  float2 both;
  sincosf(static_cast<float>(position - turn.earlier) * turn.frequencies[pair], &both.y, &both.x);
  return {both.x * turn.factor, both.y * turn.factor};
}

NYBBLE_DEVICE float2 turned(float2 pair, float2 turn) {
  return {pair.x * turn.x - pair.y * turn.y, pair.y * turn.x + pair.x * turn.y};
}

}  // namespace nybble::cuda
