#pragma once

// Writes a folder that is either complete or absent. `quantize` writes its checkpoint through one.

#include <filesystem>
#include <string_view>

namespace nybble {

// A folder whose content appears only once it is complete. Its name must be free, or an empty folder, which is filled
// and not replaced: it may be a mount point or someone's current directory, and it has a mode and a group. The content
// waits in a hidden folder beside the name or inside that folder. What a killed process left there is cleared by the
// next.
class AtomicFolder {
 public:
  explicit AtomicFolder(const std::filesystem::path& target);
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;
  ~AtomicFolder();

  // Where to write.
  const std::filesystem::path& path() const { return temporary_; }
  // Into a folder that exists, entries move one by one. `last` names the one by which readers know that all are there.
  void commit(std::string_view last);

 private:
  void discard() const;
  void move_entries(std::string_view last);

  std::filesystem::path target_;
  std::filesystem::path temporary_;
  int lock_ = -1;
};

}  // namespace nybble
