#include "serving/shared_text.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace nybble {
namespace {

TEST(SharedText, BehavesAsAString) {
  std::minstd_rand random(1);
  std::array<SharedText, 3> texts;
  std::array<std::string, 3> strings;
  for (int turn = 0; turn < 3000; ++turn) {
    const size_t one = random() % 3;
    const size_t other = (one + 1) % 3;
    const unsigned action = random() % 4;
    if (action == 0) {
      const std::string text(random() % (turn % 3 == 0 ? 50'000 : 9), static_cast<char>(turn));
      texts[one].add(text);
      strings[one] += text;
    } else if (action == 1 && strings[one].size() + strings[other].size() < 400'000) {
      texts[one].join(texts[other]);
      strings[one] += strings[other];
    } else {
      const size_t front = texts[one].front().size();
      const size_t bytes = action == 2 ? front : random() % (front + 1);
      texts[one].drop(bytes);
      strings[one].erase(0, bytes);
    }
    ASSERT_EQ(texts[one].size(), strings[one].size());
    ASSERT_TRUE(texts[one].str() == strings[one]) << "turn " << turn;
  }
}

}  // namespace
}  // namespace nybble
