#pragma once

// The interface to the processes of tensor parallelism: messages from the leader, and collectives. ranks/ implements
// it, and the engine and the back ends call it.

#include <cstddef>
#include <exception>
#include <span>
#include <string>

#include "ops/matrix.h"

namespace nybble {

inline constexpr int kMaxRanks = 64;

struct Rank {
  int index = 0;
  int count = 1;

  bool leads() const { return index == 0; }
  // Its part of `size` things, cut at multiples of `unit`. Earlier ranks take what does not divide, so later ones may
  // get nothing.
  Range share(int size, int unit = 1) const;
};

// How ranks meet through host memory. All must make the same calls in the same order.
class RankGroup {
 public:
  static constexpr size_t kBoxBytes = size_t{1} << 18;

  RankGroup(Rank rank, Rank on_host) : rank_(rank), on_host_(on_host) {}
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;
  virtual ~RankGroup() = default;

  Rank rank() const { return rank_; }
  // Among the ranks of its own machine.
  Rank on_host() const { return on_host_; }

  void meet() { exchange(0); }
  // From the leader to the others.
  void broadcast(std::string& message);
  // As a Backend's, for fp32 in host memory. The sum is taken in the order of the ranks.
  void all_reduce(const Matrix& matrix, int rows);
  void all_gather(const Matrix& matrix, int rows);

  // A DeviceError that names the first rank to have died, if one has. Any thread may ask.
  virtual std::exception_ptr loss() const { return nullptr; }
  void check() const;
  // Ends a group whose ranks are still in step. The others get an empty message, if they get any.
  virtual void close() {}

 protected:
  // What each rank handed in, a stride apart. It lasts until the next exchange.
  struct Boxes {
    const std::byte* first;
    size_t stride;
  };

  // kBoxBytes long, and another one after each exchange.
  virtual std::byte* outbox() = 0;
  // Hands in the start of the outbox, and waits until all have.
  virtual Boxes exchange(size_t bytes) = 0;

 private:
  void spread(std::span<std::byte> bytes);

  Rank rank_;
  Rank on_host_;
};

}  // namespace nybble
