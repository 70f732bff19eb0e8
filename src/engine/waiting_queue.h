#pragma once

// The sequences that the scheduler has not admitted yet, or has preempted, in the two orders that it takes them in.

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "engine/sequence.h"

namespace nybble {

class WaitingQueue {
 public:
  bool empty() const { return by_id_.empty(); }
  int size() const { return static_cast<int>(by_id_.size()); }

  // Its `expected_rows` must stay as they are while it waits.
  void add(const std::shared_ptr<Sequence>& sequence) {
    by_id_.emplace(sequence->id, sequence);
    by_rows_.emplace(sequence->expected_rows, sequence->id);
  }
  // Null if it is not here.
  std::shared_ptr<Sequence> take(uint64_t id) {
    auto node = by_id_.extract(id);
    if (!node) return nullptr;
    by_rows_.erase({node.mapped()->expected_rows, id});
    return std::move(node.mapped());
  }
  void clear() {
    by_id_.clear();
    by_rows_.clear();
  }

  // The queue must not be empty. Of two that are equally short, the older comes first.
  const Sequence& oldest() const { return *by_id_.begin()->second; }
  const Sequence& shortest() const { return *by_id_.at(by_rows_.begin()->second); }

  // The rows of up to `count` sequences that each need fewer than `rows`. It stops counting at `enough`.
  int64_t rows_of_shorter(int rows, int count, int enough) const {
    int64_t sum = 0;
    for (auto one = by_rows_.begin(); one != by_rows_.end() && one->first < rows && count-- > 0 && sum < enough; ++one)
      sum += one->first;
    return sum;
  }

  // The same of any `count` sequences, with at most `rows` for each.
  int64_t rows_up_to(int rows, int count, int enough) const {
    int64_t sum = 0;
    for (auto one = by_rows_.begin(); one != by_rows_.end() && count-- > 0 && sum < enough; ++one)
      sum += std::min(one->first, rows);
    return sum;
  }

 private:
  std::map<uint64_t, std::shared_ptr<Sequence>> by_id_;
  std::set<std::pair<int, uint64_t>> by_rows_;
};

}  // namespace nybble
