#pragma once

#include <filesystem>

namespace nybble {

// A folder that appears under its name only once it is complete. Until then it is hidden beside that name, and what a
// killed process left there is cleared by the next. The name must be free, or an empty folder.
class AtomicFolder {
 public:
  explicit AtomicFolder(const std::filesystem::path& target);
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;
  ~AtomicFolder();

  // Where to write.
  const std::filesystem::path& path() const { return temporary_; }
  void commit();

 private:
  void discard() const;

  std::filesystem::path target_;
  std::filesystem::path temporary_;
  int lock_ = -1;
};

}  // namespace nybble
