#include "checkpoint/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cctype>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/files.h"
#include "base/interruption.h"
#include "base/log.h"
#include "checkpoint/hub/content_hash.h"

namespace nybble::hub {
namespace {

namespace fs = std::filesystem;

fs::path repository_folder(const fs::path& cache, std::string id) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  return cache / ("models--" + id);
}

std::optional<uint64_t> size_of(const fs::path& file) {
  std::error_code error;
  const uint64_t size = fs::file_size(file, error);
  return error ? std::nullopt : std::optional(size);
}

void write_file(const fs::path& path, std::string_view content) {
  fs::create_directories(path.parent_path());
  AtomicFile file(path);
  file.write(content);
  file.commit();
}

// A file that is made if it is missing, and keeps its content if not.
class WritableFile {
 public:
  explicit WritableFile(fs::path path) : path_(std::move(path)) {
    fs::create_directories(path_.parent_path());
    descriptor_ = ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor_ < 0) fail_to_write();
  }
  WritableFile(const WritableFile&) = delete;
  WritableFile& operator=(const WritableFile&) = delete;
  ~WritableFile() { ::close(descriptor_); }

  // Where the file system has no locks, two processes write the same bytes to the same places, which does no harm.
  void lock(std::string_view name) const {
    const auto is_taken = [&] { return ::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; };
    if (!is_taken()) return;
    notice("waiting for another process that is downloading {}", name);
    while (is_taken()) Interruption::sleep(0.05);
  }

  void write_at(uint64_t offset, std::string_view bytes) const {
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t count = ::pwrite(descriptor_, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
      if (count > 0) done += count;
      if (count < 0 && errno != EINTR) fail_to_write();
    }
  }

  void flush() const {
    if (::fsync(descriptor_) != 0) fail_to_write();
  }

 private:
  [[noreturn]] void fail_to_write() const {
    const std::string reason = std::generic_category().message(errno);
    fail("cannot write {}: {}", path_.string(), reason);
  }

  fs::path path_;
  int descriptor_ = -1;
};

// Brings the hash to the first `size` bytes of what is stored.
void catch_up(ContentHash& hash, const RemoteFile& file, const fs::path& path, uint64_t size) {
  if (hash.size() == size) return;
  hash = ContentHash(file);
  const MappedFile stored(path);
  for (auto rest = stored.bytes().first(std::min<size_t>(size, stored.bytes().size())); !rest.empty();
       Interruption::check()) {
    const auto piece = rest.first(std::min<size_t>(rest.size(), 16 << 20));
    stored.fetch(piece);
    hash.add({reinterpret_cast<const char*>(piece.data()), piece.size()});
    MappedFile::evict(piece);
    rest = rest.subspan(piece.size());
  }
}

// False if the whole turns out to have the wrong hash. Wrong bytes are not kept.
bool complete_file(const fs::path& path, const RemoteFile& file, Downloader& downloader,
                   Downloader::Progress progress) {
  if (size_of(path) > file.size) fs::remove(path);
  const WritableFile partial(path);
  ContentHash hash(file);
  const auto append = [&](uint64_t offset, std::string_view bytes) {
    catch_up(hash, file, path, offset);
    partial.write_at(offset, bytes);
    hash.add(bytes);
  };
  if (!downloader.download(file, fs::file_size(path), append, progress)) {
    fs::remove(path);
    fail("the server sent something other than the {} bytes of {}", file.size, file.name);
  }
  partial.flush();
  catch_up(hash, file, path, file.size);
  if (hash.matches()) return true;
  fs::remove(path);
  return false;
}

}  // namespace

Snapshot::Snapshot(const fs::path& cache, const std::string& id, std::string commit)
    : repository_(repository_folder(cache, id)), commit_(std::move(commit)) {
  try {
    const Setting tree = Setting::load_if_present(repository_ / "trees" / (commit_ + ".json"));
    if (tree["format_version"].value_or(0) == 1 && tree["files"].is_object()) listing_ = tree["files"];
  } catch (const Error&) {
    listing_ = {};  // a damaged listing only costs the requests that it would have saved
  }
}

std::optional<Snapshot> Snapshot::of_revision(const fs::path& cache, const std::string& id,
                                              const std::string& revision) {
  const fs::path reference = repository_folder(cache, id) / "refs" / revision;
  std::string commit = size_of(reference) ? read_text_file(reference) : revision;
  std::erase_if(commit, [](unsigned char c) { return std::isspace(c); });
  if (!is_hash(commit)) return std::nullopt;
  return Snapshot(cache, id, commit);
}

Snapshot::State Snapshot::state(const std::string& name) const {
  if (size_of(folder() / name)) return State::kCached;
  if (size_of(repository_ / ".no_exist" / commit_ / name)) return State::kNotInRepository;
  if (listing_) return listing_[name] ? State::kNotDownloaded : State::kNotInRepository;
  std::error_code ignored;
  return fs::is_symlink(folder() / name, ignored) ? State::kNotDownloaded : State::kUnknown;
}

// Not huggingface_hub's name: its parallel downloaders leave holes in their partial files.
fs::path Snapshot::partial_path(const RemoteFile& file) const { return blob_path(file) += ".nybble.incomplete"; }

uint64_t Snapshot::bytes_to_download(const RemoteFile& file) const {
  if (size_of(blob_path(file)) == file.size) return 0;
  const uint64_t present = size_of(partial_path(file)).value_or(0);
  return present <= file.size ? file.size - present : file.size;
}

void Snapshot::store(const RemoteFile& file, Downloader& downloader, Downloader::Progress progress) const {
  const WritableFile guard(repository_.parent_path() / ".locks" / repository_.filename() / (file.etag + ".lock"));
  guard.lock(file.name);

  if (size_of(blob_path(file)) != file.size && state(file.name) != State::kCached) {
    const fs::path path = partial_path(file);
    // The fault may lie in what an earlier run left, or in one bad transfer.
    for (int attempt = 1; !complete_file(path, file, downloader, progress); ++attempt) {
      if (attempt == 2) fail("{} arrived twice with another hash than {}, so it was not kept", file.name, file.etag);
      notice("{} has the wrong hash, and is downloaded again", file.name);
    }
    fs::rename(path, blob_path(file));
  }
  progress(file.size);

  if (state(file.name) == State::kCached) return;
  fs::create_directories((folder() / file.name).parent_path());
  fs::remove(folder() / file.name);  // a link whose blob was deleted
  std::error_code no_links;
  fs::create_symlink(blob_path(file).lexically_relative((folder() / file.name).parent_path()), folder() / file.name,
                     no_links);
  if (no_links) fs::rename(blob_path(file), folder() / file.name);  // as huggingface_hub does on such a file system
}

void Snapshot::record_absent(const std::string& name) const {
  write_file(repository_ / ".no_exist" / commit_ / name, "");
}

void Snapshot::record_revision(const std::string& revision) const {
  if (revision != commit_) write_file(repository_ / "refs" / revision, commit_);
}

}  // namespace nybble::hub
