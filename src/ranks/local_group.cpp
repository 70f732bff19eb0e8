#include "ranks/local_group.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <system_error>
#include <thread>

#include "base/error.h"
#include "base/interruption.h"
#include "base/stopwatch.h"

namespace nybble::ranks {

// The boxes follow it as [2][rank]. Exchanges take the two sets in turn, so one barrier each is enough: nobody can
// refill a box before all have come to the next exchange, and so have read it.
struct LocalGroup::Header {
  pid_t leader;
  bool spins;
  std::array<std::array<char, 1024>, kMaxRanks> reasons;
  alignas(64) std::atomic<uint32_t> arrivals;
  alignas(64) std::atomic<uint32_t> finished_exchanges;
  std::atomic<uint32_t> sleepers;
};

namespace {

constexpr double kSpinSeconds = 2e-3;
constexpr timespec kNap = {0, 50'000'000};  // between looks for a lost rank

// std::atomic's own waits do not reach other processes.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  ::syscall(SYS_futex, &word, operation, value, &kNap, nullptr, 0);
}

[[noreturn]] void fail_to_share(int descriptor) {
  const std::string reason = std::generic_category().message(errno);
  ::close(descriptor);
  fail("cannot share memory between ranks: {}", reason);
}

}  // namespace

LocalGroup::LocalGroup(int count, bool spins)
    : RankGroup({0, count}, {0, count}), descriptor_(::memfd_create("nybble-ranks", MFD_CLOEXEC)) {
  if (descriptor_ < 0 || ::ftruncate(descriptor_, static_cast<off_t>(bytes())) != 0) fail_to_share(descriptor_);
  map();
  header_->leader = ::getpid();
  header_->spins = spins;
}

LocalGroup::LocalGroup(Rank rank) : RankGroup(rank, rank), descriptor_(kInheritedDescriptor) {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0 || status.st_size != bytes()) fail("ranks are started by -tp, not by hand");
  map();
}

LocalGroup::~LocalGroup() {
  ::munmap(header_, bytes());
  ::close(descriptor_);
}

void LocalGroup::map() {
  void* memory = ::mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (memory == MAP_FAILED) fail_to_share(descriptor_);
  header_ = static_cast<Header*>(memory);
}

size_t LocalGroup::bytes() const { return sizeof(Header) + 2 * kBoxBytes * rank().count; }

pid_t LocalGroup::leader() const { return header_->leader; }

void LocalGroup::leave_reason(std::string_view reason) {
  auto& own = header_->reasons[rank().index];
  reason.copy(own.data(), own.size() - 1);
}

std::string_view LocalGroup::reason_of(int index) const { return header_->reasons[index].data(); }

std::byte* LocalGroup::boxes() const {
  return reinterpret_cast<std::byte*>(header_ + 1) + exchanges_ % 2 * kBoxBytes * rank().count;
}

std::byte* LocalGroup::outbox() { return boxes() + kBoxBytes * rank().index; }

RankGroup::Boxes LocalGroup::exchange(size_t /*bytes*/) {
  const Boxes filled = {boxes(), kBoxBytes};
  const uint32_t before = exchanges_++;
  std::atomic<uint32_t>& finished = header_->finished_exchanges;
  if (++header_->arrivals == exchanges_ * rank().count) {
    finished = exchanges_;
    if (header_->sleepers > 0) futex(finished, FUTEX_WAKE, INT_MAX);
  }
  for (const Stopwatch clock; header_->spins && finished == before && clock.seconds() < kSpinSeconds;)
    std::this_thread::yield();
  while (finished == before) {
    check();
    Interruption::check();
    ++header_->sleepers;
    futex(finished, FUTEX_WAIT, before);
    --header_->sleepers;
  }
  return filled;
}

}  // namespace nybble::ranks
