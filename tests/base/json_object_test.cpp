#include <fmt/core.h>
#include <gtest/gtest.h>

#include <random>

#include "base/json_value.h"

namespace nybble {
namespace {

// The library's own ordered object is slow, but says what is right.
TEST(JsonObject, ActsAsTheLibrarysOrderedObjectDoes) {
  std::mt19937 random(1);
  for (const unsigned keys : {5U, 24U, 200U}) {
    Json ours = Json::object();
    auto theirs = nlohmann::ordered_json::object();
    for (int step = 0; step < 2000; ++step) {
      const std::string key = fmt::format("k{}", random() % keys);
      ASSERT_EQ(ours.contains(key), theirs.contains(key));
      ASSERT_EQ(ours.value(key, -1), theirs.value(key, -1));
      const unsigned action = random() % 400;
      if (action < 150) {
        ours[key] = step;
        theirs[key] = step;
      } else if (action < 240) {
        ASSERT_EQ(ours.emplace(key, step).second, theirs.emplace(key, step).second);
      } else if (action < 380) {
        ASSERT_EQ(ours.erase(key), theirs.erase(key));
      } else if (action < 399) {
        ours = action % 2 == 0 ? Json(ours) : parse_json(ours.dump(), "the object");
        ASSERT_EQ(ours.dump(), theirs.dump());
      } else {
        ours.clear();
        theirs.clear();
      }
    }
    EXPECT_EQ(ours.dump(), theirs.dump());
  }
}

TEST(JsonObject, ARepeatedKeyKeepsItsFirstPlaceAndItsLastValue) {
  EXPECT_EQ(parse_json(R"({"b": 1, "a": 2, "b": 3})", "the object").dump(), R"({"b":3,"a":2})");
}

TEST(JsonObject, AddingAKeyMovesNoOtherValue) {
  Json object;
  const Json* first = &object["first"];
  for (int i = 0; i < 100; ++i) object[std::to_string(i)] = i;
  EXPECT_EQ(&object["first"], first);
}

}  // namespace
}  // namespace nybble
