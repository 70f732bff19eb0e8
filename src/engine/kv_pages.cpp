#include "engine/kv_pages.h"

#include <numeric>
#include <utility>

#include "ops/attention.h"

namespace nybble {

KvPages::KvPages(const std::vector<KvKind>& kinds) {
  for (const KvKind& kind : kinds) {
    Pool& pool = pools_.emplace_back(Pool{kind, std::vector<int32_t>(kind.pages)});
    std::iota(pool.free.rbegin(), pool.free.rend(), 0);
  }
}

bool KvPages::extend(PageTables& tables, int first, int length) {
  tables.resize(pools_.size());
  const size_t needed = ceil_div(length, kPageTokens);
  bool fits = true;
  for (size_t kind = 0; kind < pools_.size(); ++kind) {
    Pool& pool = pools_[kind];
    const int unseen = pool.kind.window == 0 ? 0 : (first + 1 - pool.kind.window) / kPageTokens;
    for (int index = unseen - 1; index >= 0 && tables[kind][index] >= 0; --index) {
      pool.free.push_back(std::exchange(tables[kind][index], -1));
    }
    fits = fits && tables[kind].size() + pool.free.size() >= needed;
  }
  for (size_t kind = 0; fits && kind < pools_.size(); ++kind) {
    for (auto& free = pools_[kind].free; tables[kind].size() < needed; free.pop_back())
      tables[kind].push_back(free.back());
  }
  return fits;
}

void KvPages::roll_back(PageTables& tables, int length) {
  for (size_t kind = 0; kind < tables.size(); ++kind) {
    for (auto& table = tables[kind]; std::ssize(table) > ceil_div(length, kPageTokens); table.pop_back()) {
      if (table.back() >= 0) pools_[kind].free.push_back(table.back());
    }
  }
}

int KvPages::pages_in_use() const {
  int pages = 0;
  for (const Pool& pool : pools_) pages += pool.kind.pages - static_cast<int>(pool.free.size());
  return pages;
}

}  // namespace nybble
