#include "cache/kv_pages.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <map>
#include <set>

#include "ops/attention.h"

namespace nybble {
namespace {

RC_GTEST_PROP(KvPages, VisibleKeysAlwaysHavePagesOfTheirOwn, ()) {
  const std::vector<KvKind> kinds = {{0, 12}, {*rc::gen::inRange(1, 100), 9}};
  KvPages pages(kinds);
  std::array<PageTables, 3> tables;
  std::array<int, 3> lengths = {};
  for (int move = 0; move < 60; ++move) {
    const int sequence = *rc::gen::inRange(0, 3);
    const int first = lengths[sequence];
    const int rows = *rc::gen::resize(100, rc::gen::inRange(1, 70));
    // Some of the new rows are drafts that are rejected.
    const bool fits = pages.extend(tables[sequence], first, first + rows);
    lengths[sequence] = fits ? first + *rc::gen::resize(100, rc::gen::inRange(0, rows + 1)) : 0;
    pages.roll_back(tables[sequence], lengths[sequence]);

    std::set<std::pair<size_t, int>> held;
    for (size_t i = 0; i < tables.size(); ++i) {
      for (size_t kind = 0; kind < tables[i].size(); ++kind) {
        for (const int page : tables[i][kind]) {
          if (page >= 0) RC_ASSERT(held.emplace(kind, page).second);
        }
        const int oldest = kinds[kind].window == 0 ? 0 : std::max(0, lengths[i] + 1 - kinds[kind].window);
        for (int key = oldest; key < lengths[i]; ++key) RC_ASSERT(tables[i][kind].at(key / kPageTokens) >= 0);
      }
    }
    RC_ASSERT(pages.pages_in_use() == std::ssize(held));
  }
}

// Each page is marked with the key that it was written for, and what a sequence can see must have its own marks.
RC_GTEST_PROP(KvPages, CachedPagesHoldWhatTheirKeysSay, ()) {
  const std::vector<KvKind> kinds = {{0, 12}, {*rc::gen::inRange(1, 100), 10}};
  KvPages pages(kinds);
  std::map<std::pair<size_t, int>, PageKey> marks;
  std::array<PageTables, 3> tables;
  for (int move = 0; move < 60; ++move) {
    PageTables& own = tables[*rc::gen::inRange(0, 3)];
    pages.roll_back(own, 0);
    std::vector<PageKey> keys(*rc::gen::resize(100, rc::gen::inRange(1, 6)));
    const auto text = *rc::gen::resize(100, rc::gen::inRange<uint64_t>(0, 4));
    for (uint64_t index = 0; index < keys.size(); ++index) keys[index] = {index, index < 2 ? text / 2 : text};
    if (move % 17 == 0) pages.forget(keys);
    int index = pages.attach(own, keys);
    for (size_t kind = 0; kind < kinds.size(); ++kind) {
      const int oldest = kinds[kind].window == 0 ? 0 : std::max(0, index * kPageTokens + 1 - kinds[kind].window);
      for (int page = oldest / kPageTokens; page < index; ++page)
        RC_ASSERT(marks.at({kind, own[kind][page]}) == keys[page]);
    }
    for (; index < std::ssize(keys) && pages.extend(own, index * kPageTokens, (index + 1) * kPageTokens); ++index) {
      for (size_t kind = 0; kind < kinds.size(); ++kind) marks[{kind, own[kind][index]}] = keys[index];
      pages.publish(own, index, keys[index]);
    }
  }
  for (PageTables& own : tables) pages.roll_back(own, 0);
  RC_ASSERT(pages.pages_in_use() == 0);
}

TEST(KvPages, AWindowRecyclesItsPages) {
  KvPages pages({{.window = 40, .pages = 3}});
  PageTables tables;
  for (int position = 0; position < 1000; ++position) ASSERT_TRUE(pages.extend(tables, position, position + 1));
}

}  // namespace
}  // namespace nybble
