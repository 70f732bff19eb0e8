#include "engine/engine.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "backends/registry/registry.h"
#include "support/expect_error.h"

namespace nybble {
namespace {

using Tokens = std::vector<int32_t>;

constexpr const char* kSlidingSecondLayer =
    R"({"use_sliding_window": true, "sliding_window": 20, "max_window_layers": 1})";

Request request_number(int number) {
  Request request{.sampling = {.temperature = number % 4 == 0 ? 0.0F : 0.9F,
                               .top_p = number % 3 == 0 ? 0.8F : 1.0F,
                               .seed = number,
                               .max_tokens = 20 + number % 7}};
  for (int i = 0; i <= number * 37 % 90; ++i)
    request.prompt.push_back(static_cast<int32_t>(random_bits(number, i) % 128));
  return request;
}

std::map<uint64_t, Tokens> drain(Engine& engine) {
  std::map<uint64_t, Tokens> replies;
  while (engine.busy()) {
    for (const Output& output : engine.step()) replies[output.request].push_back(output.token.value_or(-1));
  }
  EXPECT_EQ(engine.pages_in_use(), 0);
  return replies;
}

Tokens generate(Engine& engine, Request request) {
  const uint64_t id = engine.add(std::move(request));
  return drain(engine)[id];
}

std::vector<float> logits_of(Engine& engine, const Tokens& tokens) {
  std::vector<float> all;
  engine.add({.prompt = tokens,
              .score = [&](int, std::span<const float> row) { all.insert(all.end(), row.begin(), row.end()); }});
  drain(engine);
  return all;
}

class EngineTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      platform_ = detect_platform(GetParam());
    } catch (const Error& error) {
      GTEST_SKIP() << "GPU test skipped: " << error.what();
    }
  }

  Plan plan(int sequences, int rows, int threads = 2, bool invariant = true) const {
    return make_plan("tests/checkpoints/qwen2-awq-gemm", platform_,
                     {.checkpoint = {.config_overrides = kSlidingSecondLayer},
                      .arithmetic = {.batch_invariant = invariant},
                      .threads = threads,
                      .max_model_len = 128,
                      .max_num_batched_tokens = rows,
                      .max_num_seqs = sequences,
                      .scores = true});
  }

  Platform platform_;
};

TEST_P(EngineTest, RepliesDoNotDependOnTheLoad) {
  constexpr int kRequests = 65;
  Engine alone(plan(1, 128, 1));
  std::map<uint64_t, Tokens> expected;
  for (int i = 0; i < kRequests; ++i) expected[i] = generate(alone, request_number(i));

  for (const auto& [sequences, rows, pages] : {std::array{65, 512, 0}, {8, 7, 0}, {44, 100, 6}}) {
    Plan crowded = plan(sequences, rows, 3);
    // So few pages that sequences are preempted over and over.
    for (KvKind& kind : crowded.memory.kv_kinds) kind.pages = pages > 0 ? pages : kind.pages;
    Engine engine(std::move(crowded));
    for (int i = 0; i < kRequests; ++i) engine.add(request_number(i));
    EXPECT_EQ(drain(engine), expected) << sequences << " sequences";
  }
}

TEST_P(EngineTest, LogitsDoNotDependOnChunksOrNeighbours) {
  const Tokens prompt = request_number(7).prompt;
  Engine whole(plan(1, 128, 1));
  for (const int rows : {1, 5, 33}) {
    Engine engine(plan(4, rows, 3));
    for (int i = 0; i < 3; ++i) engine.add(request_number(i));
    EXPECT_TRUE(logits_of(engine, prompt) == logits_of(whole, prompt)) << rows << " rows a step";
  }
}

TEST_P(EngineTest, GreedyDecodingFollowsAFreshPrefill) {
  Engine engine(plan(3, 64, 2, false));
  for (const int number : {4, 8, 12}) engine.add(request_number(number));
  for (const auto& [id, reply] : drain(engine)) {
    Tokens tokens = request_number(4 + 4 * static_cast<int>(id)).prompt;
    const size_t first = tokens.size() - 1;
    tokens.insert(tokens.end(), reply.begin(), reply.end());
    const std::vector<float> logits = logits_of(engine, tokens);
    for (size_t i = 0; i < reply.size(); ++i) {
      const std::span<const float> row(&logits[(first + i) * 128], 128);
      const auto [lowest, highest] = std::ranges::minmax(row);
      EXPECT_GE(row[reply[i]], highest - 0.01F * (highest - lowest));
    }
  }
}

TEST_P(EngineTest, EndsAtAStopTokenOrAFullContext) {
  Engine engine(plan(1, 64));
  Request request = request_number(1);
  const Tokens reply = generate(engine, request);
  request.sampling.stop_token_ids = {reply[5]};
  EXPECT_EQ(generate(engine, request), Tokens(reply.begin(), std::ranges::find(reply, reply[5]) + 1));
  EXPECT_EQ(generate(engine, {.prompt = Tokens(120, 3)}).size(), 8);
}

TEST_P(EngineTest, SeedsRepeatAndPenaltiesAct) {
  Engine engine(plan(1, 64));
  const auto reply = [&](const SamplingParams& sampling) { return generate(engine, {{1, 2, 3}, sampling}); };
  EXPECT_EQ(reply({.seed = 5}), reply({.seed = 5}));
  EXPECT_NE(reply({.seed = 5}), reply({.seed = 6}));
  EXPECT_NE(reply({}), reply({}));
  const auto distinct = [](const Tokens& tokens) { return std::set(tokens.begin(), tokens.end()).size(); };
  const size_t plain = distinct(reply({.temperature = 0}));
  EXPECT_GT(distinct(reply({.temperature = 0, .frequency_penalty = 2})), plain);
  EXPECT_GT(distinct(reply({.temperature = 0, .repetition_penalty = 100})), plain);
}

TEST_P(EngineTest, ARefusedOrCancelledRequestLeavesNothingBehind) {
  Engine engine(plan(2, 16));
  EXPECT_ERROR(engine.add({}), "the prompt is empty");
  EXPECT_ERROR(engine.add({.prompt = {128}}), "token id 128 is outside");
  EXPECT_ERROR(engine.add({.prompt = Tokens(128)}), "context of 128 tokens");
  EXPECT_ERROR(engine.add({{1}, {.top_p = 0}}), "top_p must be above 0");
  EXPECT_FALSE(engine.busy());
  const uint64_t cancelled = engine.add(request_number(2));
  const uint64_t kept = engine.add(request_number(1));
  engine.step();
  engine.cancel(cancelled);
  const auto replies = drain(engine);
  EXPECT_THAT(replies, testing::ElementsAre(testing::Pair(kept, generate(engine, request_number(1)))));
}

INSTANTIATE_TEST_SUITE_P(On, EngineTest, testing::Values("cpu", "cuda"), [](const auto& test) { return test.param; });

}  // namespace
}  // namespace nybble
