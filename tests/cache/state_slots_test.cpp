#include "cache/state_slots.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <map>

namespace nybble {
namespace {

// Sequences of one text have the same tokens, so a state is known by its text and its position.
struct Reader {
  Reader(uint64_t own_text, int own_prompt_length) : text(own_text), prompt_length(own_prompt_length) {
    for (uint64_t page = 0; page < 400; ++page) keys.push_back({page, text});
  }

  SnapshotKeys snapshots() const { return {keys, 1 << 20, prompt_length}; }
  int cached_tokens(const StateSlots& slots) const {
    return slots.count_cached(std::span(keys).first((prompt_length - 1) / kPageTokens)) * kPageTokens;
  }
  void attach(StateSlots& slots) {
    computed = cached_tokens(slots);
    slots.attach(state, std::span(keys).first(computed / kPageTokens));
  }
  void read_to(StateSlots& slots, int end, int rows) {
    for (Step step; computed < end; computed = std::min(end, computed + rows))
      ASSERT_TRUE(slots.extend(state, {computed, std::min(end, computed + rows)}, snapshots(), step));
  }
  void release(StateSlots& slots) { slots.release(state, std::exchange(computed, 0), snapshots()); }

  uint64_t text;
  int prompt_length;
  std::vector<PageKey> keys;
  SequenceState state;
  int computed = 0;
};

RC_GTEST_PROP(StateSlots, EverySequenceLoadsItsOwnState, ()) {
  StateSlots slots(*rc::gen::inRange(kMinStateSlots, 12));
  std::vector<Reader> readers;
  readers.reserve(3);
  for (int i = 0; i < 3; ++i) readers.emplace_back(*rc::gen::inRange(0, 2), *rc::gen::inRange(1, 700));
  std::map<int32_t, std::pair<uint64_t, int>> contents;
  for (int turn = 0; turn < 25; ++turn) {
    std::map<int32_t, const Reader*> writers;
    std::multimap<int32_t, const Reader*> loaders;
    auto next = contents;
    for (Reader& reader : readers) {
      if (*rc::gen::inRange(0, 6) == 0) reader.release(slots);
      if (reader.computed == 0) reader.attach(slots);
      Step step;
      const int rows = *rc::gen::element(1, 1, 31, 32, 256, 300);
      if (!slots.extend(reader.state, {reader.computed, reader.computed + rows}, reader.snapshots(), step)) {
        reader.release(slots);
        continue;
      }
      int drafts = 0;
      while (rows == 1 && drafts < 3 && slots.extend_for_draft(reader.state, reader.computed + 1 + drafts, step))
        ++drafts;
      const int32_t loaded = step.loaded_slots.at(0);
      RC_ASSERT((loaded < 0 ? reader.computed == 0 : contents[loaded] == std::pair(reader.text, reader.computed)));
      loaders.emplace(loaded, &reader);
      const int accepted = *rc::gen::inRange(0, drafts + 1);
      for (int row = 0; row < rows + drafts; ++row) {
        const int32_t slot = step.stored_slots.at(row);
        if (slot < 0) continue;
        RC_ASSERT(writers.emplace(slot, &reader).second);
        next[slot] = {row < rows + accepted ? reader.text : 99, reader.computed + row + 1};
      }
      reader.computed += rows + accepted;
    }
    for (const auto& [slot, reader] : loaders) RC_ASSERT((!writers.contains(slot) || writers[slot] == reader));
    contents = next;
  }
  for (Reader& reader : readers) reader.release(slots);
  RC_ASSERT(slots.in_use() == 0);
}

TEST(StateSlots, ANextTurnStartsWithin256TokensOfWhereItParts) {
  StateSlots slots(40);
  Reader first(1, 1000);
  first.read_to(slots, 1000, 512);
  first.read_to(slots, 1700, 1);
  first.release(slots);
  for (const int shared : {300, 990, 1000, 1290, 1700})
    EXPECT_LT(shared - Reader(1, shared + 1).cached_tokens(slots), 256);
  EXPECT_EQ(Reader(1, 1000).cached_tokens(slots), 992);
}

TEST(StateSlots, ALongPromptOrReplyLeavesAnotherChatsSnapshots) {
  StateSlots slots(9);
  Reader chat(1, 600);
  chat.read_to(slots, 600, 512);
  chat.release(slots);
  Reader other(2, 8000);
  other.read_to(slots, 8000, 4096);
  other.read_to(slots, 12000, 1);
  other.release(slots);
  EXPECT_EQ(chat.cached_tokens(slots), 576);
  EXPECT_EQ(other.cached_tokens(slots), 7968);
  EXPECT_EQ(Reader(2, 12001).cached_tokens(slots), 11776);
}

}  // namespace
}  // namespace nybble
