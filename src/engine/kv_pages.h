#pragma once

#include <cstdint>
#include <vector>

namespace nybble {

// Layers with the same window share a pool of pages, and one page table a sequence.
struct KvKind {
  int window = 0;  // 0 keeps every token
  int pages = 0;
};

// A sequence's pages, by kind and position. A page that has slid out of its window is -1.
using PageTables = std::vector<std::vector<int32_t>>;

class KvPages {
 public:
  explicit KvPages(const std::vector<KvKind>& kinds);

  // Makes room for the positions first .. length - 1, and frees the pages that no query from `first` on can see.
  // If pages are short it takes none and returns false.
  bool extend(PageTables& tables, int first, int length);

  // Keeps `length` tokens: 0 to release a sequence, or at least the last `first` to take back rejected drafts.
  void roll_back(PageTables& tables, int length);

  int pages_in_use() const;

 private:
  struct Pool {
    KvKind kind;
    std::vector<int32_t> free;  // the page freed last goes out first, so that few pages are ever touched
  };

  std::vector<Pool> pools_;
};

}  // namespace nybble
