#pragma once

// Counts the users of numbered pieces of device memory, and finds them again by key. KvPages and StateSlots use it.

#include <array>
#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

namespace nybble {

// Names the tokens of a page and of all pages before it.
using PageKey = std::array<uint64_t, 2>;

// The pages of one kind of KV. Sequences may share a page that has a key, and it outlives them until room is needed.
class PagePool {
 public:
  explicit PagePool(int pages) : pages_(pages) {}

  int size() const { return pages_; }
  int in_use() const { return static_cast<int>(users_.size() - free_.size() - idle_.size()); }

  // There must be one that is not in use.
  int32_t take();
  void share(int32_t page);
  void release(int32_t page);

  std::optional<int32_t> find(const PageKey& key) const;
  // Does nothing if the page or the key is known already.
  void publish(int32_t page, const PageKey& key);
  // Makes it the first to be evicted, unless it is shared again before then.
  void demote(const PageKey& key);
  // Whether take() would evict nothing but such a page.
  bool has_spare() const;
  void forget(const PageKey& key);
  void forget_all();
  // Frees every page, whatever state a failed call left. Allocates nothing.
  void clear();

 private:
  struct Published {
    PageKey key;
    std::list<int32_t>::iterator idle_place;
    bool is_demoted = false;
  };
  struct KeyHash {
    size_t operator()(const PageKey& key) const { return key[0]; }
  };

  int pages_;
  std::vector<int32_t> users_;  // of each page that was ever taken
  std::vector<int32_t> free_;   // the page freed last goes out first, so that few pages are ever touched
  std::list<int32_t> idle_;     // published and unused, the longest so first
  std::unordered_map<int32_t, Published> published_;
  std::unordered_map<PageKey, int32_t, KeyHash> by_key_;
};

}  // namespace nybble
