// How steps are shared between requests. These count steps, and time nothing.

#include <gtest/gtest.h>

#include <atomic>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/interruption.h"
#include "engine/requests.h"

namespace nybble::test {
namespace {

constexpr int kStepRows = 32;

Plan plan_for_fairness(int sequences, bool prefix_caching = false) {
  return make_plan("tests/checkpoints/qwen2-awq-gemm", detect_platform("cpu"),
                   {.max_model_len = 1024,
                    .max_num_batched_tokens = kStepRows,
                    .max_num_seqs = sequences,
                    .prefix_caching = prefix_caching,
                    .allows_long_context = true,
                    .scores = true});
}

Request prompt_of(int length, int32_t token) { return {Tokens(length, token), {.temperature = 0, .max_tokens = 1}}; }

bool has_token_for(const std::vector<Output>& outputs, uint64_t id) {
  return std::ranges::any_of(outputs, [&](const Output& output) { return output.request == id && output.token; });
}

int steps_until_token(Engine& engine, uint64_t id) {
  int steps = 1;
  while (engine.busy() && !has_token_for(engine.step(), id)) ++steps;
  return steps;
}

TEST(Fairness, AShortPromptStartsAtOnceBehindLongOnes) {
  for (const bool scored : {false, true}) {
    Engine engine(plan_for_fairness(8));
    for (int i = 0; i < 3; ++i) {
      Request request = prompt_of(1000, i);
      if (scored) request.sampling.prompt_logprobs = 0;
      engine.add(std::move(request));
    }
    engine.step();
    EXPECT_EQ(steps_until_token(engine, engine.add(prompt_of(5, 9))), 1);
  }
}

TEST(Fairness, ALongPromptKeepsHalfOfEachStepUnderAFloodOfShortOnes) {
  Engine engine(plan_for_fairness(64));
  const uint64_t id = engine.add(prompt_of(640, 1));
  int steps = 1;
  for (; steps < 100; ++steps) {
    for (int i = 0; i < 10; ++i) engine.add(prompt_of(8, 2));
    if (has_token_for(engine.step(), id)) break;
  }
  EXPECT_EQ(steps, 640 / (kStepRows / 2));
}

TEST(Fairness, PromptsTakeSmallerStepsWhileOthersDecodeUnlessTheyPileUp) {
  const auto steps_of_a_prompt = [](bool others_decode, int prompts) {
    Plan plan = make_plan(
        "tests/checkpoints/qwen2-awq-gemm", detect_platform("cpu"),
        {.max_model_len = 1024, .max_num_batched_tokens = 1000, .max_num_seqs = 8, .allows_long_context = true});
    plan.pacing = {.rows = 600};
    Engine engine(std::move(plan));
    if (others_decode) engine.add({Tokens(3, 1), {.max_tokens = 20}});
    engine.step();
    const uint64_t first = engine.add(prompt_of(900, 2));
    for (int i = 1; i < prompts; ++i) engine.add(prompt_of(900, 2));
    return steps_until_token(engine, first);
  };
  EXPECT_EQ(steps_of_a_prompt(false, 1), 1);
  EXPECT_EQ(steps_of_a_prompt(true, 1), 2);
  EXPECT_EQ(steps_of_a_prompt(true, 5), 1);
}

TEST(Fairness, APileOfPromptsKeepsFullStepsToItsEnd) {
  Plan plan = make_plan(
      "tests/checkpoints/qwen2-awq-gemm", detect_platform("cpu"),
      {.max_model_len = 1024, .max_num_batched_tokens = 1000, .max_num_seqs = 8, .allows_long_context = true});
  plan.pacing = {.rows = 600};
  Engine engine(std::move(plan));
  engine.add({Tokens(3, 1), {.max_tokens = 40}});
  engine.step();
  uint64_t last = 0;
  for (int i = 0; i < 5; ++i) last = engine.add(prompt_of(900, 2));
  EXPECT_EQ(steps_until_token(engine, last), 5);
  engine.step();
  EXPECT_EQ(steps_until_token(engine, engine.add(prompt_of(900, 2))), 2);
}

TEST(Fairness, PacingCountsTheKeysThatAPromptAttendsTo) {
  const Pacing pacing = {.rows = 2100, .cost_of_a_key = 1e-4};
  EXPECT_EQ(pacing.rows_after(0), 2048);
  EXPECT_EQ(pacing.rows_after(10000), 1024);
  EXPECT_EQ(pacing.rows_after(1000000), 512);
  EXPECT_GT(Pacing{}.rows_after(1000000), 1000000);
}

TEST(Fairness, ChoicesShareOnePrefillAndKeepTheirBits) {
  std::vector<Request> choices(6, prompt_of(641, 3));
  for (size_t i = 0; i < choices.size(); ++i) choices[i].sampling = {.seed = i, .max_tokens = 3};
  Engine alone(plan_for_fairness(1));
  for (const Request& request : choices) alone.add(request);
  const auto expected = drain(alone);

  for (const bool prefix_caching : {false, true}) {
    Engine engine(plan_for_fairness(8, prefix_caching));
    engine.add(0, choices);
    std::map<uint64_t, Tokens> replies;
    int steps = 0;
    for (; engine.busy(); ++steps) {
      for (const Output& output : engine.step()) replies[output.request].push_back(output.token.value());
    }
    EXPECT_EQ(replies, expected);
    EXPECT_EQ(steps, 640 / kStepRows + 3);
    engine.add(6, {choices.front()});
    EXPECT_EQ(steps_until_token(engine, 6), prefix_caching ? 1 : 640 / kStepRows + 1);
  }
}

TEST(Fairness, ManyChoicesLeaveRoomForAnotherRequest) {
  Engine engine(plan_for_fairness(8));
  engine.add(0, std::vector<Request>(100, {{1, 2}, {.max_tokens = 500}}));
  engine.step();
  engine.add(100, {prompt_of(5, 9)});
  EXPECT_EQ(steps_until_token(engine, 100), 1);
}

// Its mask is not ready until the test says so.
class StalledConstraint : public TokenConstraint {
 public:
  bool fill_mask(std::span<uint32_t> mask) override {
    while (is_stalled) Interruption::sleep(0.001);
    if (fails) fail("too much work");
    std::ranges::fill(mask, 0);
    mask[0] = 1 << 7;
    return true;
  }
  void accept(int32_t /*token*/) override {}
  void mark() override {}
  void rewind() override {}

  std::atomic<bool> is_stalled = true;
  bool fails = false;
};

TEST(Fairness, OthersRunWhileAMaskIsComputed) {
  for (const bool fails : {false, true}) {
    Engine engine(plan_for_fairness(4));
    const auto constraint = std::make_shared<StalledConstraint>();
    constraint->fails = fails;
    const uint64_t slow = engine.add({.prompt = {1}, .sampling = {.max_tokens = 1}, .constraint = constraint});
    const uint64_t other = engine.add({{1}, {.max_tokens = 20}});
    for (int step = 0; step < 20; ++step) EXPECT_TRUE(has_token_for(engine.step(), other));
    constraint->is_stalled = false;
    std::vector<Output> outputs;
    while (outputs.empty()) outputs = engine.step();
    EXPECT_EQ(outputs.front().request, slow);
    EXPECT_EQ(outputs.front().finish, fails ? Finish::kRefused : Finish::kLength);
    EXPECT_EQ(outputs.front().token, fails ? std::nullopt : std::optional(7));
    EXPECT_FALSE(engine.busy());
  }
}

TEST(Fairness, TheCpusPrefixCacheFillsThePlansMemoryBeforeItEvicts) {
  Engine engine(plan_for_fairness(32, true));
  for (int round = 0; round < 2; ++round) {
    for (int32_t token = 0; token < 40; ++token) generate(engine, prompt_of(513, token));
  }
  EXPECT_EQ(engine.stats().prefix_hits, 40 * 512);
}

}  // namespace
}  // namespace nybble::test
