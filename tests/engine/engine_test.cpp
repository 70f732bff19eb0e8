#include "engine/engine.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "backends/registry/registry.h"
#include "engine/requests.h"
#include "support/expect_error.h"
#include "support/on_devices.h"

namespace nybble::test {
namespace {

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

TEST(Plan, ASizeOfKvForCpusLeavesAGpuAlone) {
  const auto kv = [](const char* platform, std::optional<uint64_t> anywhere) {
    return make_plan("tests/checkpoints/qwen2-awq-gemm", named_platform(platform),
                     {.kv_cache_bytes = anywhere, .cpu_kv_cache_bytes = 100000})
        .memory.kv;
  };
  EXPECT_LE(kv("avx2", std::nullopt), 100000);
  EXPECT_GT(kv("avx2", 200000), 100000);
  EXPECT_GT(kv("h100", std::nullopt), 100000);
}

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

TEST_P(EngineTest, LogprobsAreTheSameFromThePrefixCacheAndAfterPreemption) {
  constexpr int kRequests = 64;
  const auto request = [](int number) {
    Request own = request_number(number);
    own.sampling.logprobs = 1;
    if (number % 5 == 0) own.sampling.prompt_logprobs = 0;
    if (number % 9 == 0) own.sampling.presence_penalty = 0.5F;
    for (size_t i = 0; i + 3 < own.prompt.size(); ++i)
      own.prompt[i] = static_cast<int32_t>(random_bits(number % 3, i) % 128);
    return own;
  };
  Engine alone(plan(1, 128, 1));
  for (int i = 0; i < kRequests; ++i) alone.add(request(i));
  const auto expected = drain_scores(alone);

  for (const auto& [sequences, rows, pages] : {std::array{64, 512, 0}, {3, 40, 0}, {44, 100, 7}}) {
    Plan crowded = plan(sequences, rows, 3);
    crowded.prefix_caching = true;
    for (KvKind& kind : crowded.memory.kv_kinds) kind.pages = pages > 0 ? pages : kind.pages;
    Engine engine(std::move(crowded));
    for (int i = 0; i < kRequests; ++i) engine.add(request(i));
    EXPECT_TRUE(drain_scores(engine) == expected) << sequences << " sequences";
    EXPECT_GT(engine.stats().prefix_hits, 0);
    EXPECT_EQ(engine.stats().preemptions > 0, pages > 0);
  }
}

// Wide enough for a GPU to split its sums, and in batches that reach each of its regimes.
TEST_P(EngineTest, WideModelsGiveTheSameLogprobsAtAnyCountOfSequences) {
  for (const std::string name : {"qwen2-awq-gemm", "qwen3-quark-mxfp4-w4a4", "gpt-oss-quark-router"}) {
    const auto scores = [&](int sequences, int rows, bool cached) {
      Plan wide =
          make_plan("tests/checkpoints/" + name, platform_,
                    {.checkpoint = {.config_overrides = R"({"hidden_size": 768, "head_dim": 64})", .dummy = true},
                     .arithmetic = {.batch_invariant = true},
                     .threads = 2,
                     .max_model_len = 256,
                     .max_num_batched_tokens = rows,
                     .max_num_seqs = sequences});
      wide.prefix_caching = cached;
      Engine engine(std::move(wide));
      for (int i = 0; i < 257; ++i) {
        Request request = request_number(i);
        request.sampling.logprobs = 0;
        request.sampling.max_tokens = 4;
        if (i % 16 == 0) request.prompt.insert(request.prompt.begin(), 150, 7);
        engine.add(std::move(request));
      }
      return drain_scores(engine);
    };
    const auto alone = scores(1, 256, false);
    for (const auto& [sequences, rows] : {std::pair{8, 13}, {44, 300}, {65, 100}, {257, 16384}})
      EXPECT_TRUE(scores(sequences, rows, sequences != 65) == alone) << name << ", " << sequences << " sequences";
  }
}

TEST_P(EngineTest, ThePrefixCacheKeepsToItsSaltAndForgets) {
  Plan caching = plan(2, 128);
  caching.prefix_caching = true;
  Engine engine(std::move(caching));
  const auto cached_tokens = [&](int length, uint64_t salt) {
    engine.add({.prompt = Tokens(length, 7), .sampling = {.max_tokens = 1}, .cache_salt = salt});
    return engine.step().at(0).cached_tokens;
  };
  EXPECT_EQ(cached_tokens(70, 0), 0);
  EXPECT_EQ(cached_tokens(70, 0), 64);
  // The last token is always computed, for its logits.
  EXPECT_EQ(cached_tokens(64, 0), 32);
  EXPECT_EQ(cached_tokens(70, 1), 0);
  engine.reset_prefix_cache();
  EXPECT_EQ(cached_tokens(70, 0), 0);
}

TEST_P(EngineTest, PagesThatMadeNonFiniteLogitsLeaveTheCache) {
  class Spoiled : public Attention {
   public:
    Spoiled(Backend& backend, std::unique_ptr<Attention> kernel) : backend_(backend), kernel_(std::move(kernel)) {}
    void allocate_cache(int pages) override { kernel_->allocate_cache(pages); }
    void apply(const Matrix& qkv, const Matrix& output) override {
      if (std::exchange(is_first_, false)) backend_.upload(std::vector<float>(qkv.columns, NAN), qkv);
      kernel_->apply(qkv, output);
    }

   private:
    Backend& backend_;
    std::unique_ptr<Attention> kernel_;
    bool is_first_ = true;
  };
  class Loader : public KernelLoader {
    std::unique_ptr<Attention> attention(Backend& backend, const AttentionSlot& slot) const override {
      return std::make_unique<Spoiled>(backend, KernelLoader::attention(backend, slot));
    }
  };
  Plan caching = plan(2, 256);
  caching.prefix_caching = true;
  Engine engine(std::move(caching), Loader());
  Engine clean(plan(1, 128));
  for (const int number : {2, 7}) engine.add(request_number(number));
  auto replies = drain(engine);
  EXPECT_EQ(replies[0], Tokens{-1});
  EXPECT_EQ(replies[1], generate(clean, request_number(7)));
  EXPECT_EQ(generate(engine, request_number(2)), generate(clean, request_number(2)));
}

TEST_P(EngineTest, BiasesBansAndMasksAct) {
  Engine engine(plan(3, 64));
  EXPECT_EQ(generate(engine, {{1}, {.max_tokens = 3, .logit_bias = {{9, 100}}}}), Tokens(3, 9));
  const Tokens held = generate(engine, {{1}, {.stop_token_ids = {9}, .min_tokens = 4, .logit_bias = {{9, 100}}}});
  EXPECT_EQ(std::ranges::find(held, 9) - held.begin(), 4);
  engine.add(request_number(1));
  engine.step();
  EXPECT_EQ(
      generate(engine, {.prompt = {1}, .sampling = {.max_tokens = 50}, .constraint = std::make_shared<Multiples>()})
          .size(),
      50);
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
  for (const auto& [id, reply] : drain(engine))
    expect_greedy(engine, request_number(4 + 4 * static_cast<int>(id)).prompt, reply);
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

// A request that watches its logits keeps every step from being planned ahead.
TEST_P(EngineTest, PenaltiesAreTheSameWhenStepsArePlannedAhead) {
  const auto replies = [&](bool waits) {
    Engine engine(plan(24, 64));
    for (int i = 0; i < 21; ++i) {
      Request request = request_number(i);
      request.sampling.repetition_penalty = i % 2 == 0 ? 1.3F : 1;
      request.sampling.frequency_penalty = i % 3 == 0 ? 0.7F : 0;
      request.sampling.logit_bias = {{i, 4}};
      request.sampling.logprobs = 0;
      if (waits) request.watch = [](int, std::span<const float>) {};
      engine.add(std::move(request));
    }
    return drain_scores(engine);
  };
  EXPECT_TRUE(replies(false) == replies(true));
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

NYBBLE_TEST_ON_DEVICES(EngineTest);

}  // namespace
}  // namespace nybble::test
