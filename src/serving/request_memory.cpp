#include "serving/request_memory.h"

#include <utility>

#include "serving/request_error.h"

namespace nybble {

MemoryClaim::MemoryClaim(MemoryClaim&& other) noexcept
    : memory_(std::move(other.memory_)), bytes_(std::exchange(other.bytes_, 0)) {}

MemoryClaim& MemoryClaim::operator=(MemoryClaim&& other) noexcept {
  release();
  memory_ = std::move(other.memory_);
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

void MemoryClaim::resize(uint64_t bytes, std::string_view purpose) {
  if (!memory_ || bytes == bytes_) return;
  const std::lock_guard lock(memory_->mutex_);
  const uint64_t others = memory_->in_use_ - bytes_;
  if (bytes > bytes_ && bytes > (memory_->budget_ - others) / 2) {
    const auto mib = [](uint64_t count) { return static_cast<double>(count) / (1 << 20); };
    const std::string need = fmt::format("{} would take {:.1f} MiB", purpose, mib(bytes));
    if (bytes > memory_->budget_ / 2) {
      throw RequestError(RequestError::Kind::kInvalid,
                         fmt::format("{}, and a request may have {:.1f}, which is half of --max-request-memory", need,
                                     mib(memory_->budget_ / 2)));
    }
    throw RequestError(RequestError::Kind::kBusy, need + ", and other requests hold too much of --max-request-memory");
  }
  memory_->in_use_ = others + bytes;
  bytes_ = bytes;
}

void MemoryClaim::release() noexcept {
  if (bytes_ == 0) return;
  const std::lock_guard lock(memory_->mutex_);
  memory_->in_use_ -= std::exchange(bytes_, 0);
}

}  // namespace nybble
