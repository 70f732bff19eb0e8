#include "base/host_buffer.h"

#include <sys/mman.h>

#include "base/error.h"
#include "base/strings.h"

namespace nybble {

HostBuffer::HostBuffer(size_t size, Pages pages) {
  if (size == 0) return;
  void* mapping = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) fail("out of memory: cannot reserve {}", format_bytes(size));
  ::madvise(mapping, size, pages == Pages::kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  data_ = mapping;
  size_ = size;
}

HostBuffer::~HostBuffer() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

}  // namespace nybble
