#pragma once

// Reading, mapping and safely replacing files, with errors that name the path. Checkpoints, the hub cache and the
// commands use these.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace nybble {

// The whole file; pipes work too.
std::string read_file(const std::filesystem::path& path);

// As Python reads a file in text mode with "utf-8-sig": no byte-order mark, and every line ends in "\n".
std::string read_text_file(const std::filesystem::path& path);

// A file that appears under its name only once it is complete, so that a failed write loses nothing. Links to it,
// and the owner, mode and attributes of the file that it replaces, stay as they are.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t size);
  void write(std::string_view text) { write(text.data(), text.size()); }
  // From any thread.
  void write_at(uint64_t offset, std::span<const uint8_t> bytes) const;
  void commit();

 private:
  void flush() const;
  bool rename_over_target();
  void copy_into_target();

  std::filesystem::path path_;
  std::filesystem::path target_;     // where its links lead; empty for a device or pipe, which is written directly
  std::filesystem::path temporary_;  // empty too if the target's folder takes no new file
  int descriptor_ = -1;
};

// A read-only mapping of a whole file.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const uint8_t> bytes() const { return {data_, size_}; }

  // Brings some of its bytes into memory. This fails where touching them would end the process with SIGBUS.
  void fetch(std::span<const uint8_t> bytes) const;
  // Stops counting these bytes of some MappedFile against the process. They stay readable.
  static void evict(std::span<const uint8_t> bytes);

 private:
  std::filesystem::path path_;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace nybble
