#include "cache/kv_pages.h"

#include <algorithm>
#include <utility>

#include "ops/attention.h"

namespace nybble {

int KvPages::Pool::first_visible_page(int position) const {
  return window == 0 ? 0 : std::max(0, position + 1 - window) / kPageTokens;
}

KvPages::KvPages(const std::vector<KvKind>& kinds) {
  for (const KvKind& kind : kinds) pools_.push_back({kind.window, PagePool(kind.pages)});
}

bool KvPages::extend(PageTables& tables, int first, int length) {
  tables.resize(pools_.size());
  const int needed = ceil_div(length, kPageTokens);
  bool fits = true;
  for (size_t kind = 0; kind < pools_.size(); ++kind) {
    Pool& pool = pools_[kind];
    for (int index = pool.first_visible_page(first) - 1; index >= 0 && tables[kind][index] >= 0; --index) {
      pool.pages.release(std::exchange(tables[kind][index], -1));
    }
    fits = fits && std::ssize(tables[kind]) + pool.pages.size() - pool.pages.in_use() >= needed;
  }
  for (size_t kind = 0; fits && kind < pools_.size(); ++kind) {
    while (std::ssize(tables[kind]) < needed) tables[kind].push_back(pools_[kind].pages.take());
  }
  return fits;
}

// From the end, so that the cache gives up a prefix's last pages first.
void KvPages::roll_back(PageTables& tables, int length) {
  for (size_t kind = 0; kind < tables.size(); ++kind) {
    for (auto& table = tables[kind]; std::ssize(table) > ceil_div(length, kPageTokens); table.pop_back()) {
      if (table.back() >= 0) pools_[kind].pages.release(table.back());
    }
  }
}

int KvPages::count_cached(std::span<const PageKey> keys) const {
  int usable = 0;
  std::vector<int> first_of_run(pools_.size());
  for (int count = 1; count <= std::ssize(keys); ++count) {
    bool complete = true;
    for (size_t kind = 0; kind < pools_.size(); ++kind) {
      if (!pools_[kind].pages.find(keys[count - 1])) first_of_run[kind] = count;
      complete = complete && first_of_run[kind] <= pools_[kind].first_visible_page(count * kPageTokens);
    }
    if (complete) usable = count;
  }
  return usable;
}

int KvPages::attach(PageTables& tables, std::span<const PageKey> keys) {
  const int usable = count_cached(keys);
  tables.assign(pools_.size(), std::vector<int32_t>(usable, -1));
  for (size_t kind = 0; kind < pools_.size(); ++kind) {
    for (int index = pools_[kind].first_visible_page(usable * kPageTokens); index < usable; ++index) {
      pools_[kind].pages.share(tables[kind][index] = pools_[kind].pages.find(keys[index]).value());
    }
  }
  return usable;
}

void KvPages::publish(const PageTables& tables, int index, const PageKey& key) {
  for (size_t kind = 0; kind < tables.size(); ++kind) {
    if (tables[kind][index] >= 0) pools_[kind].pages.publish(tables[kind][index], key);
  }
}

void KvPages::forget(std::span<const PageKey> keys) {
  for (Pool& pool : pools_) {
    for (const PageKey& key : keys) pool.pages.forget(key);
  }
}

void KvPages::forget_all() {
  for (Pool& pool : pools_) pool.pages.forget_all();
}

void KvPages::clear() {
  for (Pool& pool : pools_) pool.pages.clear();
}

int KvPages::pages_in_use() const {
  int pages = 0;
  for (const Pool& pool : pools_) pages += pool.pages.in_use();
  return pages;
}

double KvPages::usage() const {
  double fullest = 0;
  for (const Pool& pool : pools_)
    fullest = std::max(fullest, static_cast<double>(pool.pages.in_use()) / pool.pages.size());
  return fullest;
}

}  // namespace nybble
