#include "text/tokenizer/text_stream.h"

#include <gmock/gmock.h>

#include <random>

#include "support/expect_error.h"
#include "tokenizer/small_tokenizer.h"

namespace nybble::test {
namespace {

using ::testing::ElementsAre;

// What each push returns, and then `finish`.
std::vector<std::string> run(TextStream& stream, const std::vector<int32_t>& ids) {
  std::vector<std::string> texts;
  texts.reserve(ids.size() + 1);
  for (const int32_t id : ids) texts.push_back(stream.push(id));
  texts.push_back(stream.finish());
  return texts;
}

std::vector<std::string> run(const std::vector<int32_t>& ids, std::vector<std::string> stops = {}, bool skip = true) {
  TextStream stream(small_tokenizer(), std::move(stops), skip);
  return run(stream, ids);
}

TEST(TextStream, HoldsBackASplitCharacter) {
  EXPECT_THAT(run({0xE2, 0x82, 0xAC, 'a'}), ElementsAre("", "", "€", "a", ""));
  EXPECT_THAT(run({0xE2, 0x82, 'a', 0xFF, 0xF0, 0x9F}), ElementsAre("", "", "\uFFFDa", "\uFFFD", "", "", "\uFFFD"));
}

TEST(TextStream, SkipsSpecialAndUnknownIds) {
  EXPECT_THAT(run({0xC3, kStart, 9999, 0xA9, kThink}), ElementsAre("", "", "", "é", "<think>", ""));
  EXPECT_THAT(run({kStart, kEnd}, {"</s>"}, false), ElementsAre("<s>", "", ""));
}

TEST(TextStream, HoldsBackOnlyWhatMayBecomeAStopString) {
  EXPECT_THAT(run({kSpaceA, 'b', 'x', kAb}, {"abc", ""}), ElementsAre(" ", "", "abx", "", "ab"));
  EXPECT_THAT(run({'x', kAbc, 'y'}, {"b"}), ElementsAre("x", "a", "", ""));
  EXPECT_THAT(run({0xC3, 0xA8, 0xC3, 0xA9, 'a'}, {"é"}), ElementsAre("", "è", "", "", "", ""));
}

TEST(TextStream, RefusesAStopStringThatIsNotUtf8) { EXPECT_ERROR(run({}, {"a\xC3"}), "a stop string is not valid"); }

// The text before the first stop string to end, and that string.
std::pair<std::string, std::string> cut_plainly(const std::string& text, const std::vector<std::string>& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      const std::string part = text.substr(begin, end - begin);
      if (std::ranges::count(stops, part) > 0) return {text.substr(0, begin), part};
    }
  }
  return {text, ""};
}

TEST(TextStream, StopsAtTheSamePlaceHoweverTheTextIsCut) {
  const Tokenizer tokenizer = small_tokenizer();
  const std::vector<int32_t> pool = {'a', 'b', 'c', kAb, kAbc, kAa};
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    std::vector<std::string> stops(1 + random() % 3);
    for (std::string& stop : stops) {
      for (auto size = 2 + random() % 5; size > 0; --size) stop += "aabc"[random() % 4];
    }
    std::vector<int32_t> ids(random() % 12);
    std::string text;
    for (int32_t& id : ids) {
      id = pool[random() % pool.size()];
      text += tokenizer.token_bytes(id);
    }
    const auto [expected, stop] = cut_plainly(text, stops);
    for (const std::vector<int32_t>& cut : {ids, std::vector<int32_t>(text.begin(), text.end())}) {
      TextStream stream(tokenizer, stops);
      std::string shown;
      for (const std::string& part : run(stream, cut)) shown += part;
      ASSERT_EQ(shown, expected);
      ASSERT_EQ(stream.stop_string(), stop);
      ASSERT_EQ(stream.stopped(), !stop.empty());
    }
  }
}

}  // namespace
}  // namespace nybble::test
