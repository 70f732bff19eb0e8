// The two rates that bound every kernel, from loops that do nothing else.

#include <cstring>

#include "backends/cpu/amx.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"
#include "base/stopwatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/ceilings.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// Both loops return what they made, so that none of their work can be left out.

int32_t read_streams(const int32_t* words, size_t count, int streams) {
  constexpr int kLineWords = kCacheLine / sizeof(int32_t);
  // An odd number of lines apart, the streams do not meet in one set of the cache.
  const size_t length = ((count / streams / kLineWords - 1) | 1) * kLineWords;
  Ints seen = hn::Zero(kI32);
  for (size_t at = 0; at < length; at += kLineWords) {
    for (int stream = 0; stream < streams; ++stream) {
      if (streams > 1) prefetch(words + stream * length + at, kStreamLead);
      NYBBLE_UNROLL
      for (int i = 0; i < kLineWords; i += kLanes)
        seen = hn::Or(seen, hn::Load(kI32, words + stream * length + at + i));
    }
  }
  return hn::GetLane(hn::SumOfLanes(kI32, seen));
}

template <typename Dot>
int32_t multiply_bytes(int64_t products) {
  constexpr int kSums = 12;  // enough chains to hide the latency
  typename Dot::Sum sums[kSums];
  NYBBLE_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = Dot::start(i);
  Ints factor = hn::Zero(kI32);
  for (int64_t done = 0; done < products; done += kSums * kVectorBytes) {
    NYBBLE_UNROLL
    for (int i = 0; i < kSums; ++i) {
      factor = pinned(factor);
      Dot::add(sums[i], factor, factor);
    }
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kSums; ++i) factor = hn::Add(factor, Dot::finish(sums[i]));
  return hn::GetLane(factor);
}

int32_t multiply([[maybe_unused]] const Simd& simd, int64_t products) {
#if HWY_TARGET == HWY_AVX3
  if (simd.has_amx) return amx::multiply_idly(products), 0;
#endif
#if HWY_TARGET != HWY_SSE4
  if (simd.byte_dot) return multiply_bytes<QuadDot>(products);
#endif
  return multiply_bytes<NarrowDot>(products);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {
namespace {

// Tasks a second, at the median of a few runs.
double task_rate(ThreadPool& pool, int tasks, FunctionRef<int32_t(int task)> work) {
  std::array<double, 5> seconds{};
  std::atomic<int32_t> results = 0;
  for (double& run : seconds) {
    const Stopwatch clock;
    pool.run(tasks, [&](int task, int /*worker*/) { results += work(task); });
    run = clock.seconds();
  }
  std::ranges::sort(seconds);
  return tasks / seconds[seconds.size() / 2];
}

}  // namespace

Work measure_ceilings(const Simd& simd, ThreadPool& pool, size_t bytes) {
  constexpr size_t kPageWords = 1024;
  constexpr int64_t kTaskProducts = int64_t{1} << 28;
  int32_t (*const read)(const int32_t*, size_t, int) = NYBBLE_FOR_TARGET(simd.target, read_streams);
  int32_t (*const multiply)(const Simd&, int64_t) = NYBBLE_FOR_TARGET(simd.target, multiply);

  const int tasks = 16 * pool.size();
  const size_t task_words = round_up(bytes / sizeof(int32_t) / tasks + 1, kPageWords);
  const size_t task_bytes = sizeof(int32_t) * task_words;
  const HostBuffer buffer(tasks * task_bytes, HostBuffer::Pages::kHuge);
  const auto words_of = [&](int task) { return buffer.as<int32_t>() + task * task_words; };
  // Pages that were never written are all one page of zeros.
  pool.run(tasks, [&](int task, int /*worker*/) { std::memset(words_of(task), 1, task_bytes); });

  double reads = 0;
  for (const int streams : kStreamCounts)
    reads =
        std::max(reads, task_rate(pool, tasks, [&](int task) { return read(words_of(task), task_words, streams); }));
  return {reads * static_cast<double>(task_bytes),
          kTaskProducts * task_rate(pool, tasks, [&](int /*task*/) { return multiply(simd, kTaskProducts); })};
}

}  // namespace nybble::cpu
#endif
