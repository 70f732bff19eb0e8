#include "checkpoint/hub/downloader.h"

#include <algorithm>
#include <deque>
#include <future>

#include "base/interruption.h"
#include "base/work_pool.h"

namespace nybble::hub {
namespace {

constexpr size_t kConnections = 8;  // over all files
constexpr std::chrono::milliseconds kWatchPeriod{50};

// Threads that end with this object: it tells them to stop at their next Interruption::check(), and joins them.
template <typename Result>
class Tasks {
 public:
  ~Tasks() { is_cancelled_ = true; }

  size_t size() const { return futures_.size(); }

  void start(auto work) {
    futures_.push_back(std::async(std::launch::async, [this, work] {
      const auto poll = [this] {
        if (is_cancelled_) throw Cancelled();
      };
      const Interruption interruption(poll);
      return work();
    }));
  }

  // The oldest one's result. It calls `watch` while it waits.
  Result take(FunctionRef<void()> watch) {
    while (futures_.front().wait_for(kWatchPeriod) != std::future_status::ready) watch();
    std::future<Result> oldest = std::move(futures_.front());
    futures_.pop_front();
    return oldest.get();
  }

  void cancel() { is_cancelled_ = true; }

 private:
  std::atomic<bool> is_cancelled_ = false;
  std::deque<std::future<Result>> futures_;
};

struct OutsideRange : std::exception {};

}  // namespace

// A client for one thread. One whose work has thrown is not used again.
class Downloader::Lease {
 public:
  explicit Lease(Downloader& owner) : owner_(owner), client_(take(owner)) {}

  auto run(auto work) {
    auto result = work(client_);
    owner_.has_answered_ = true;
    const std::lock_guard lock(owner_.mutex_);
    owner_.idle_.push_back(std::move(client_));
    return result;
  }

 private:
  static Client take(Downloader& owner) {
    const std::lock_guard lock(owner.mutex_);
    if (owner.idle_.empty()) return {owner.id_, owner.options_, owner.has_answered_};
    Client client = std::move(owner.idle_.back());
    owner.idle_.pop_back();
    return client;
  }

  Downloader& owner_;
  Client client_;
};

Downloader::Downloader(std::string id, HubOptions options) : id_(std::move(id)), options_(std::move(options)) {}

std::optional<RemoteFile> Downloader::find(const std::string& revision, const std::string& name) {
  return Lease(*this).run([&](Client& client) { return client.find(revision, name); });
}

void Downloader::for_each_file(size_t count, size_t threads, FunctionRef<void(size_t)> work,
                               FunctionRef<void()> watch) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr first_failure;
  Tasks<void> tasks;
  const auto take_files = [&] {
    ++open_files_;
    try {
      for (size_t index = next++; index < count; index = next++) {
        Interruption::check();
        work(index);
      }
    } catch (const std::exception&) {
      if (!has_failed.exchange(true)) first_failure = std::current_exception();
      tasks.cancel();
    }
    --open_files_;
  };
  while (tasks.size() < std::min(count, threads)) tasks.start(take_files);
  while (tasks.size() > 0) tasks.take(watch);
  if (first_failure) std::rethrow_exception(first_failure);
}

bool Downloader::download(const RemoteFile& file, uint64_t offset, Client::Sink sink, Progress progress) {
  const auto deliver = [&](uint64_t position, std::string_view bytes) {
    sink(position, bytes);
    progress(position + bytes.size());
  };
  const auto stream = [&](uint64_t begin, uint64_t end) {
    return Lease(*this).run([&](Client& client) { return client.download(file, begin, end, deliver); });
  };
  // The first range comes alone. A server that knows no ranges sends the whole file for it.
  const std::optional<uint64_t> reached = stream(offset, std::min(file.size, offset + options_.range_bytes));
  return reached && stream(download_ranges(file, *reached, sink, progress), file.size);
}

uint64_t Downloader::download_ranges(const RemoteFile& file, uint64_t offset, Client::Sink sink, Progress progress) {
  std::atomic<uint64_t> arrived = offset;
  const auto count = [&](uint64_t bytes) { progress(arrived += bytes); };
  const auto check = [] { Interruption::check(); };
  Tasks<std::optional<std::string>> ranges;
  for (uint64_t asked = offset; offset < file.size;) {
    while (asked < file.size && ranges.size() * std::max<size_t>(1, open_files_) < kConnections) {
      const uint64_t end = std::min(file.size, asked + options_.range_bytes);
      ranges.start([&, begin = std::exchange(asked, end), end] { return read_range(file, begin, end, count); });
    }
    check();
    const std::optional<std::string> bytes = ranges.take(check);
    if (!bytes) break;
    sink(offset, *bytes);
    offset += bytes->size();
  }
  return offset;
}

std::optional<std::string> Downloader::read_range(const RemoteFile& file, uint64_t begin, uint64_t end,
                                                  Progress count) {
  std::string range;
  range.reserve(end - begin);
  const auto append = [&](uint64_t position, std::string_view bytes) {
    if (position != begin + range.size() || bytes.size() > end - position) throw OutsideRange();
    range += bytes;
    count(bytes.size());
  };
  try {
    if (Lease(*this).run([&](Client& client) { return client.download(file, begin, end, append); })) return range;
    return std::nullopt;
  } catch (const OutsideRange&) {
    return std::nullopt;
  }
}

}  // namespace nybble::hub
