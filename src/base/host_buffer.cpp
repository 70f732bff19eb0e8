#include "base/host_buffer.h"

#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/strings.h"

namespace nybble {
namespace {

// A policy that the user has set, as with numactl, stands. A container may forbid both calls, which costs only speed.
void interleave(void* mapping, size_t size) {
  int policy = 0;
  if (::get_mempolicy(&policy, nullptr, 0, nullptr, 0) != 0 || policy != MPOL_DEFAULT) return;
  const std::unique_ptr<bitmask, decltype(&numa_bitmask_free)> nodes(numa_get_run_node_mask(), numa_bitmask_free);
  if (nodes) ::mbind(mapping, size, MPOL_INTERLEAVE, nodes->maskp, nodes->size + 1, 0);
}

}  // namespace

HostBuffer::HostBuffer(size_t size, Pages pages) {
  if (size == 0) return;
  void* mapping = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) fail("out of memory: cannot reserve {}", format_bytes(size));
  constexpr size_t kGrownBytes = size_t{8} << 20;
  const size_t small = pages == Pages::kHuge ? 0 : pages == Pages::kSmall ? size : std::min(size, kGrownBytes);
  ::madvise(mapping, small, MADV_NOHUGEPAGE);
  if (small < size) ::madvise(static_cast<char*>(mapping) + small, size - small, MADV_HUGEPAGE);
  if (pages != Pages::kSmall) interleave(mapping, size);
  data_ = mapping;
  size_ = size;
}

HostBuffer::~HostBuffer() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

}  // namespace nybble
