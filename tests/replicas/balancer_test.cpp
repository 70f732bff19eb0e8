// The choice of a replica, with no process. test_replicas.py has the rest, with real ones.

#include "server/replicas/balancer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/json_value.h"

namespace nybble::test {
namespace {

using server::Balancer;
using server::prompt_keys;
using Keys = std::vector<server::PromptKey>;

std::string random_text(std::mt19937& random, size_t bytes) {
  std::string text(bytes, ' ');
  for (char& letter : text) letter = static_cast<char>('a' + random() % 26);
  return text;
}

Keys keys_of(const char* body) { return prompt_keys(Json::parse(body)); }

Keys chat_keys(const std::vector<std::string>& texts) {
  Json messages = Json::array();
  for (const std::string& text : texts) messages.push_back({{"role", "user"}, {"content", text}});
  return prompt_keys({{"messages", messages}});
}

int place(Balancer& balancer, const Keys& keys) {
  const int index = balancer.choose(keys, [](int) { return true; }).value();
  balancer.begin(index, keys);
  return index;
}

TEST(PromptKeys, OnlyThePromptCounts) {
  const Keys plain = keys_of(R"({"system": "Be brief.", "messages": [{"role": "user", "content": "Why?"}]})");
  EXPECT_EQ(plain.size(), 2);
  EXPECT_EQ(plain, keys_of(R"({"max_tokens": 9, "user": "u", "tools": null, "messages": [{"content": [{"type": "text",
      "text": "Why?", "cache_control": {"type": "ephemeral", "ttl": "1h"}}], "role": "user"}], "system": "Be brief."})"));
  for (const char* other : {R"({"prompt": "b"})", R"({"prompt": "a", "cache_salt": "s"})", R"({"prompt": [97]})",
                            R"({"prompt": "a", "model": "adapter"})"})
    EXPECT_NE(keys_of(R"({"prompt": "a"})"), keys_of(other)) << other;
}

TEST(PromptKeys, ALongerPromptRepeatsAShorterOnesKeys) {
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    const std::string text = random_text(random, 1 + random() % 40'000);
    const std::string more = random_text(random, 1 + random() % 500);
    const Keys shorter = chat_keys({text});
    EXPECT_EQ(shorter.back().bytes, text.size());
    EXPECT_TRUE(std::equal(shorter.begin(), shorter.end(), chat_keys({text, more}).begin()));
    // A text that grows loses only its last step.
    EXPECT_TRUE(std::equal(shorter.begin(), shorter.end() - 1, prompt_keys({{"prompt", text + more}}).begin()));
  }
}

TEST(PromptKeys, AreFewForAnyBody) {
  EXPECT_LT(chat_keys(std::vector<std::string>(20'000, "a")).size(), 2000);
  EXPECT_LT(chat_keys({std::string(32 << 20, 'a')}).size(), 1000);
}

TEST(Balancer, ASystemPromptSpreadsAndChatsStay) {
  Balancer balancer(3, 1);
  std::vector<int> homes;
  for (const char* question : {"a", "b", "c", "d", "e", "f"})
    homes.push_back(place(balancer, chat_keys({"Be brief.", question})));
  EXPECT_EQ(homes, (std::vector{0, 1, 2, 0, 1, 2}));
  balancer.end(0, chat_keys({"Be brief.", "a"}));
  balancer.end(0, chat_keys({"Be brief.", "d"}));
  balancer.end(2, chat_keys({"Be brief.", "c"}));
  EXPECT_EQ(place(balancer, chat_keys({"Be brief.", "c", "Because.", "And?"})), 2);
}

TEST(Balancer, ALongPrefixMovesOnlyFromAnOverloadedOrLostReplica) {
  Balancer balancer(2, 1);
  const std::string document(20'000, 'x');
  std::vector<int> homes;
  for (const char* question : {"a", "b", "c", "d", "e", "f"})
    homes.push_back(place(balancer, chat_keys({document, question})));
  EXPECT_EQ(homes, (std::vector{0, 0, 0, 0, 1, 1}));
  EXPECT_EQ(balancer.choose(chat_keys({document, "f"}), [](int index) { return index == 0; }), 0);
  EXPECT_EQ(balancer.choose({}, [](int) { return false; }), std::nullopt);
}

// Chats begin, pause and go on at random, so that loads swing.
TEST(Balancer, KeepsNineTurnsInTenAtHomeAndTheWorkEven) {
  struct Chat {
    std::vector<std::string> texts;
    int home = -1;
    bool is_open = false;
  };
  for (const auto& [replicas, count] : {std::pair{2, 8}, {2, 64}, {8, 64}, {4, 200}}) {
    std::mt19937 random(count);
    const std::string system = random_text(random, 600);
    Balancer balancer(replicas, 1);
    std::vector<Chat> chats(count);
    std::vector<int> turns(replicas);
    int stayed = 0;
    int moved = 0;
    for (int event = 0; event < 4000; ++event) {
      Chat& chat = chats[random() % count];
      if (std::exchange(chat.is_open, !chat.is_open)) {
        balancer.end(chat.home, chat_keys(chat.texts));
        if (chat.texts.size() > 8) chat = {};
        continue;
      }
      if (chat.texts.empty()) chat.texts = {system};
      chat.texts.push_back(random_text(random, 10 + random() % 200));
      const int home = place(balancer, chat_keys(chat.texts));
      if (chat.home >= 0) ++(home == chat.home ? stayed : moved);
      ++turns[chat.home = home];
    }
    EXPECT_GT(stayed, 9 * moved) << replicas << " replicas, " << count << " chats";
    EXPECT_LT(std::ranges::max(turns), 1.3 * std::ranges::min(turns)) << replicas << " replicas, " << count << " chats";
  }
}

TEST(RecentKeys, KeepsTheLatestAndNoMoreThanTwiceAsMany) {
  server::RecentKeys keys(10);
  for (uint64_t key = 0; key < 100; ++key) {
    keys.add(key);
    for (uint64_t age = 0; age <= key; ++age) {
      if (age >= 10 && age < 20) continue;
      EXPECT_EQ(keys.contains(key - age), age < 10) << key << " " << age;
    }
  }
}

}  // namespace
}  // namespace nybble::test
