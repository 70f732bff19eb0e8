#pragma once

// The budget of host memory for requests: bodies that are arriving or being read, prompts that wait, replies that are
// being built, and events that a client has yet to take. Each takes a claim before it takes the memory.

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>

namespace nybble {

// Safe from any thread.
class RequestMemory {
 public:
  explicit RequestMemory(uint64_t budget) : budget_(budget) {}

  uint64_t in_use() const {
    const std::lock_guard lock(mutex_);
    return in_use_;
  }

 private:
  friend class MemoryClaim;

  uint64_t budget_;
  mutable std::mutex mutex_;
  uint64_t in_use_ = 0;
};

// A part of the budget, until it is destroyed. One that belongs to no budget is always granted.
class MemoryClaim {
 public:
  MemoryClaim() = default;
  explicit MemoryClaim(std::shared_ptr<RequestMemory> memory) : memory_(std::move(memory)) {}
  MemoryClaim(MemoryClaim&& other) noexcept;
  MemoryClaim& operator=(MemoryClaim&& other) noexcept;
  ~MemoryClaim() { release(); }

  uint64_t bytes() const { return bytes_; }
  // A claim may grow to half of what the others leave, so that large requests cannot shut out small ones. Past that it
  // stays as it was and throws a RequestError: busy if it might fit later, else invalid. `purpose` goes into the
  // message.
  void resize(uint64_t bytes, std::string_view purpose);
  void release() noexcept;

 private:
  std::shared_ptr<RequestMemory> memory_;
  uint64_t bytes_ = 0;
};

}  // namespace nybble
