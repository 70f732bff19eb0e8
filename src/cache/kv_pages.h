#pragma once

// The pages of KV and their prefix cache, for the scheduler. It hands out numbers, and never touches a device.

#include <cstdint>
#include <span>
#include <vector>

#include "cache/page_pool.h"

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

  // How many of the keys' pages every kind can go on from.
  int count_cached(std::span<const PageKey> keys) const;
  // Fills empty tables with those from the prefix cache, and returns their count.
  int attach(PageTables& tables, std::span<const PageKey> keys);
  // Offers one of a sequence's pages to others. It must be full once the steps planned so far have run.
  void publish(const PageTables& tables, int index, const PageKey& key);
  void forget(std::span<const PageKey> keys);
  void forget_all();
  // Frees every page, which makes all tables void.
  void clear();

  int pages_in_use() const;
  // Of the fullest pool, from 0 to 1.
  double usage() const;

 private:
  struct Pool {
    int window;
    PagePool pages;

    int first_visible_page(int position) const;
  };

  std::vector<Pool> pools_;
};

}  // namespace nybble
