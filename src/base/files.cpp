#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_on(std::string_view action, const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path.string(), reason);
}

struct OpenFile {
  explicit OpenFile(const fs::path& path) : descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor < 0) fail_on("open", path);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { ::close(descriptor); }

  int descriptor;
};

int advise(std::span<const uint8_t> bytes, int advice) {
  const size_t lead = reinterpret_cast<uintptr_t>(bytes.data()) % ::sysconf(_SC_PAGESIZE);
  return ::madvise(const_cast<uint8_t*>(bytes.data()) - lead, bytes.size() + lead, advice);
}

}  // namespace

std::string read_file(const fs::path& path) {
  const OpenFile file(path);
  std::string content;
  std::array<char, 1 << 16> block;
  while (const ssize_t count = ::read(file.descriptor, block.data(), block.size())) {
    if (count > 0) content.append(block.data(), count);
    if (count < 0 && errno != EINTR) fail_on("read", path);
  }
  return content;
}

std::string read_text_file(const fs::path& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string raw = read_file(path);
  std::string text;
  for (size_t i = raw.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; i < raw.size(); ++i) {
    if (raw[i] != '\r' || raw[i + 1] != '\n') text += raw[i] == '\r' ? '\n' : raw[i];
  }
  return text;
}

MappedFile::MappedFile(const fs::path& path) : path_(path) {
  const OpenFile file(path);
  struct stat status{};
  if (::fstat(file.descriptor, &status) != 0) fail_on("read", path);
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", path.string());
  if (status.st_size == 0) return;
  void* mapping = ::mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
  if (mapping == MAP_FAILED) fail_on("map", path);
  data_ = static_cast<uint8_t*>(mapping);
  size_ = status.st_size;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

void MappedFile::fetch(std::span<const uint8_t> bytes) const {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ. Linux before 5.14 does not know it, and says EINVAL.
  if (!bytes.empty() && advise(bytes, kPopulateRead) != 0 && errno == EFAULT)
    fail("cannot read {}: the disk failed, or the file has shrunk", path_.string());
}

void MappedFile::evict(std::span<const uint8_t> bytes) { advise(bytes, MADV_DONTNEED); }

}  // namespace nybble
