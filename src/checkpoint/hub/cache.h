#pragma once

// Reads and writes huggingface_hub's cache folder, so that both programs share their downloads. hub.cpp uses it.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "base/json.h"
#include "checkpoint/hub/downloader.h"

namespace nybble::hub {

// One commit of a repository in huggingface_hub's cache:
//   blobs/ETAG              a complete file
//   snapshots/COMMIT/NAME   a link to its blob
//   refs/REVISION           the commit of a branch or tag
//   .no_exist/COMMIT/NAME   says that the commit has no such file
//   trees/COMMIT.json       all files of the commit; only huggingface_hub writes it
class Snapshot {
 public:
  enum class State : uint8_t {
    kCached,
    kNotInRepository,
    kNotDownloaded,  // though the repository has it
    kUnknown,
  };

  Snapshot(const std::filesystem::path& cache, const std::string& id, std::string commit);
  // The commit that the revision was last seen to be.
  static std::optional<Snapshot> of_revision(const std::filesystem::path& cache, const std::string& id,
                                             const std::string& revision);

  std::filesystem::path folder() const { return repository_ / "snapshots" / commit_; }
  State state(const std::string& name) const;
  uint64_t bytes_to_download(const RemoteFile& file) const;

  // Downloads what is missing of the file, telling `progress` how many of its bytes are there. Several threads may
  // each store a file.
  void store(const RemoteFile& file, Downloader& downloader, Downloader::Progress progress) const;
  void record_absent(const std::string& name) const;
  void record_revision(const std::string& revision) const;

 private:
  std::filesystem::path blob_path(const RemoteFile& file) const { return repository_ / "blobs" / file.etag; }
  std::filesystem::path partial_path(const RemoteFile& file) const;

  std::filesystem::path repository_;
  std::string commit_;
  Setting listing_;
};

}  // namespace nybble::hub
