#pragma once

// A RankGroup for processes on one machine, which exchange messages and sums through shared memory. leader.h starts
// them.

#include <sys/types.h>

#include <string_view>

#include "ops/ranks.h"

namespace nybble::ranks {

// Where a follower finds the memory.
inline constexpr int kInheritedDescriptor = 3;

class LocalGroup : public RankGroup {
 public:
  // The leader's. Ranks that wait spin for a moment before they sleep, if `spins`.
  LocalGroup(int count, bool spins);
  // A follower's, in the memory that it inherited.
  explicit LocalGroup(Rank rank);
  ~LocalGroup() override;

  pid_t leader() const;
  // A follower's last words, which the leader reads once it has ended.
  void leave_reason(std::string_view reason);

 protected:
  int descriptor() const { return descriptor_; }
  std::string_view reason_of(int index) const;

 private:
  struct Header;

  void map();
  size_t bytes() const;
  std::byte* boxes() const;
  std::byte* outbox() override;
  Boxes exchange(size_t bytes) override;

  int descriptor_;
  Header* header_ = nullptr;
  uint32_t exchanges_ = 0;
};

}  // namespace nybble::ranks
