#pragma once

// Packs the arrays of a step into pinned memory, from which a GPU back end sends them in one copy.

#include <algorithm>
#include <span>

#include "backends/gpu/portable_kernel.h"
#include "base/error.h"

namespace nybble::gpu {

// Of the arrays that every back end sends as they are.
inline size_t common_step_bytes(const StepLimits& limits) {
  return sizeof(int32_t) * (PortableStep::max_words(limits) + limits.pages() + limits.masks()) +
         sizeof(SeenToken) * limits.seen() + sizeof(DraftCheck) * limits.outputs;
}

class StepWriter {
 public:
  explicit StepWriter(std::span<std::byte> memory) : memory_(memory) {}

  // Returns the byte at which they start, a multiple of `alignment`.
  template <typename T>
  size_t add(std::span<const T> values, size_t alignment = sizeof(int32_t)) {
    const size_t at = round_up(used_, alignment);
    if (at + values.size_bytes() > memory_.size()) fail("a step is larger than the limits that the GPU was set up for");
    std::ranges::copy(std::as_bytes(values), memory_.data() + at);
    used_ = at + values.size_bytes();
    return at;
  }

  std::span<std::byte> written() const { return memory_.first(used_); }

 private:
  std::span<std::byte> memory_;
  size_t used_ = 0;
};

}  // namespace nybble::gpu
