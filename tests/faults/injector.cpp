// The linker sends our layers' system calls through the __wrap_ functions.

#include "faults/injector.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>

#include "base/machine.h"

namespace nybble::test {
namespace {

constexpr int64_t kNever = INT64_MAX;

std::atomic<bool> armed = false;
std::atomic<Fault> kind;
std::atomic<int64_t> calls = 0;
std::atomic<int64_t> failing_call = kNever;
thread_local int spared_depth = 0;

// Also sets errno.
bool fails(Fault fault, int error) {
  if (!armed || kind != fault || spared_depth > 0) return false;
  const int64_t call = calls++;
  if (fault == Fault::kFullDisk ? call < failing_call : call != failing_call) return false;
  errno = error;
  return true;
}

// Not Asio's own wake-ups, nor the tests' output.
bool is_file(int descriptor) {
  struct stat status{};
  return descriptor > 2 && ::fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
}

int64_t calls_made(Fault fault, int64_t failing, FunctionRef<void()> trial) {
  kind = fault;
  calls = 0;
  failing_call = failing;
  armed = true;
  trial();
  armed = false;
  return calls;
}

}  // namespace

int sweep(Fault fault, int max_trials, FunctionRef<void()> trial, FunctionRef<void(bool)> check) {
  trial();  // fills what is made on first use
  const int64_t total = calls_made(fault, kNever, trial);
  check(false);
  const int64_t stride = environment_flag("NYBBLE_WHOLE_SWEEPS") ? 1 : total / max_trials + 1;
  int trials = 0;
  for (int64_t failing = 0; !testing::Test::HasFailure(); failing += stride, ++trials) {
    SCOPED_TRACE(testing::Message() << "call " << failing << " of about " << total << " fails");
    const bool met = calls_made(fault, failing, trial) > failing;
    check(met);
    if (!met) break;
  }
  std::printf("%d faults, in %ld calls\n", trials, total);
  return trials;
}

Spared::Spared() { ++spared_depth; }
Spared::~Spared() { --spared_depth; }

}  // namespace nybble::test

using nybble::test::fails;
using nybble::test::Fault;
using nybble::test::is_file;

void* operator new(size_t size) {
  void* memory = fails(Fault::kAllocation, ENOMEM) ? nullptr : std::malloc(size + (size == 0));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept { return std::malloc(size + (size == 0)); }
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,bugprone-macro-parentheses)
// nlohmann-json 3.11.2 leaks a few bytes when one of its constructors throws.
extern "C" [[gnu::visibility("default")]] int __lsan_is_turned_off() { return 1; }

#define NYBBLE_WRAP(Result, name, parameters, arguments, condition, failure) \
  extern "C" Result __real_##name parameters;                                \
  extern "C" Result __wrap_##name parameters { return (condition) ? (failure) : __real_##name arguments; }

NYBBLE_WRAP(void*, mmap, (void* at, size_t size, int access, int flags, int file, off_t offset),
            (at, size, access, flags, file, offset),
            file < 0 ? fails(Fault::kAllocation, ENOMEM) : fails(Fault::kRead, EIO), MAP_FAILED)
NYBBLE_WRAP(int, madvise, (void* at, size_t size, int advice), (at, size, advice),
            advice == MADV_POPULATE_READ && fails(Fault::kRead, EFAULT), -1)
NYBBLE_WRAP(ssize_t, read, (int file, void* to, size_t size), (file, to, size),
            is_file(file) && fails(Fault::kRead, EIO), -1)
NYBBLE_WRAP(ssize_t, recv, (int socket, void* to, size_t size, int flags), (socket, to, size, flags),
            fails(Fault::kRead, ECONNRESET), -1)
NYBBLE_WRAP(ssize_t, recvmsg, (int socket, msghdr* to, int flags), (socket, to, flags), fails(Fault::kRead, ECONNRESET),
            -1)
NYBBLE_WRAP(ssize_t, write, (int file, const void* from, size_t size), (file, from, size),
            is_file(file) && fails(Fault::kFullDisk, ENOSPC), -1)
NYBBLE_WRAP(ssize_t, pwrite, (int file, const void* from, size_t size, off_t offset), (file, from, size, offset),
            fails(Fault::kFullDisk, ENOSPC), -1)
NYBBLE_WRAP(int, fsync, (int file), (file), fails(Fault::kFullDisk, ENOSPC), -1)
NYBBLE_WRAP(int, rename, (const char* from, const char* to), (from, to), fails(Fault::kFullDisk, ENOSPC), -1)
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,bugprone-macro-parentheses)
