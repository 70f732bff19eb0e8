#pragma once

// Downloads over several connections: a few files at once, and several ranges of a large one. hub.cpp says which files,
// and the cache takes their bytes. It gets them in order, so a partial file has no holes and is hashed as it grows.

#include <atomic>
#include <mutex>
#include <vector>

#include "checkpoint/hub/client.h"

namespace nybble::hub {

class Downloader {
 public:
  // Takes the number of a file's bytes that have arrived, on any thread.
  using Progress = FunctionRef<void(uint64_t)>;

  Downloader(std::string id, HubOptions options);

  // As Client::find().
  std::optional<RemoteFile> find(const std::string& revision, const std::string& name);

  // Calls `work` with each index below `count`, in order, on so many threads. Meanwhile this thread calls `watch` now
  // and then. The first of them to throw ends the others.
  void for_each_file(size_t count, size_t threads, FunctionRef<void(size_t)> work, FunctionRef<void()> watch);

  // For that work: delivers the file from `offset`, or from its start if the server cannot resume. False if the
  // server's bytes turn out not to be of the announced size.
  bool download(const RemoteFile& file, uint64_t offset, Client::Sink sink, Progress progress);

 private:
  class Lease;

  // Returns how far it has come, which is short of the end if the server stops obeying ranges.
  uint64_t download_ranges(const RemoteFile& file, uint64_t offset, Client::Sink sink, Progress progress);
  std::optional<std::string> read_range(const RemoteFile& file, uint64_t begin, uint64_t end, Progress count);

  std::string id_;
  HubOptions options_;
  std::mutex mutex_;
  std::vector<Client> idle_;  // with their connections open
  std::atomic<bool> has_answered_ = false;
  std::atomic<size_t> open_files_ = 0;
};

}  // namespace nybble::hub
