#include "checkpoint/fetcher.h"

#include <algorithm>

namespace nybble {

void Fetcher::fetch_rows(const Tensor& tensor, Portion rows, Portion columns) {
  constexpr size_t kGapWorthACall = 8192;
  constexpr size_t kPackedTogether = 4;  // bytes, in which fields may stand in any order
  const size_t row_bytes = tensor.bytes.size() / rows.all;
  const size_t first = row_bytes * columns.wanted.begin / columns.all / kPackedTogether * kPackedTogether;
  const size_t end =
      std::min(row_bytes, round_up(ceil_div(row_bytes * columns.wanted.end, columns.all), kPackedTogether));
  if (row_bytes - (end - first) < kGapWorthACall)
    return tensor.fetch(tensor.bytes.subspan(row_bytes * rows.wanted.begin, row_bytes * rows.wanted.size()));
  for (int row = rows.wanted.begin; row < rows.wanted.end; ++row)
    tensor.fetch(tensor.bytes.subspan(row_bytes * row + first, end - first));
}

void Fetcher::fetch_inputs(const Tensor& tensor, int stored_rows, Range wanted) const {
  const uint64_t key = uint64_t{1} * wanted.begin << 32 | wanted.end;
  if (fetched_ == key) return;
  fetch_rows(tensor, {wanted, stored_rows}, {{0, 1}});
  fetched_ = key;
}

}  // namespace nybble
