#include <fmt/core.h>
#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <cmath>

#include "engine/requests.h"
#include "kernels/rig.h"
#include "tools/verify/stored_logits.h"

namespace nybble::test {
namespace {

using enum SpeculationOptions::Method;

constexpr const char* kTarget = "tests/drafters/target";

std::vector<SpeculationOptions> proposers() {
  return {{.method = kNgram, .drafts = 5, .shortest_match = 1, .longest_match = 3},
          {.method = kDrafter, .drafts = 4, .folder = kTarget, .quantization = "int4"},
          {.method = kDrafter, .drafts = 3, .folder = "tests/drafters/eagle3-llama"},
          {.method = kDrafter, .drafts = 2, .folder = "tests/drafters/eagle3-sliding"}};
}

// Every kind of request that changes a draw.
Request varied_request(int number) {
  Request request = request_number(number / 2 * 4 + number % 2);
  SamplingParams& sampling = request.sampling;
  sampling.logprobs = 1;
  if (number % 3 == 0) request.prompt.assign(70, 7);
  if (number % 5 == 1) sampling.frequency_penalty = -0.5F;
  if (number % 5 == 2) sampling.repetition_penalty = 1.05F;
  if (number % 7 == 3) request.constraint = std::make_shared<Multiples>();
  if (number % 4 == 2) sampling.stop_token_ids = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  if (number % 8 == 2) sampling.min_tokens = 9;
  if (number % 11 == 4) sampling.max_tokens.reset();
  return request;
}

class Speculation : public DeviceTest {
 protected:
  Plan plan(const SpeculationOptions& speculation, int sequences, int rows, const char* folder = kTarget,
            const char* overrides = "", bool invariant = true) const {
    return make_plan(folder, platforms_.front(),
                     {.checkpoint = {.config_overrides = overrides},
                      .arithmetic = {.batch_invariant = invariant},
                      .max_model_len = 128,
                      .max_num_batched_tokens = rows,
                      .max_num_seqs = sequences,
                      .prefix_caching = speculation.method != kNone,
                      .speculation = speculation});
  }

  static auto replies(Engine& engine) {
    for (int i = 0; i < 36; ++i) engine.add(varied_request(i));
    return drain_scores(engine);
  }

  void expect_no_change(const char* folder, const char* overrides, const std::vector<SpeculationOptions>& all) const {
    Engine plain(plan({}, 1, 128, folder, overrides));
    const auto expected = replies(plain);
    for (const SpeculationOptions& speculation : all) {
      for (const auto& [sequences, rows, pages] : {std::array{1, 128, 0}, {36, 512, 0}, {5, 9, 0}, {20, 100, 7}}) {
        SCOPED_TRACE(fmt::format("{} drafts, {} sequences", speculation.drafts, sequences));
        Plan drafting = plan(speculation, sequences, rows, folder, overrides);
        for (KvKind& kind : drafting.memory.kv_kinds) kind.pages = pages > 0 ? pages : kind.pages;
        Engine engine(std::move(drafting));
        EXPECT_TRUE(replies(engine) == expected);
        const DraftStats stats = engine.stats().drafts;
        EXPECT_GT(stats.accepted_at[1], 0);
        EXPECT_LT(stats.accepted(), stats.drafted);
      }
    }
  }
};

TEST_P(Speculation, ChangesNoTokenAndNoScore) { expect_no_change(kTarget, "", proposers()); }

TEST_P(Speculation, ChangesNothingUnderASlidingWindow) {
  constexpr const char* kFolder = "tests/checkpoints/qwen2-awq-gemm";
  expect_no_change(kFolder, kSlidingSecondLayer,
                   {proposers()[0], {.method = kDrafter, .drafts = 7, .folder = kFolder}});
}

// Any slip in the drafter's positions, pages or noise would cost a draft.
TEST_P(Speculation, AModelAcceptsAllOfItsOwnDrafts) {
  for (const int rows : {13, 512}) {
    Engine engine(plan({.method = kDrafter, .drafts = 4, .folder = kTarget}, 3, rows));
    for (int i = 0; i < 24; ++i) engine.add(request_number(i / 2));
    drain(engine);
    EXPECT_GT(engine.stats().prefix_hits, 0);
    EXPECT_GT(engine.stats().drafts.drafted, 200);
    EXPECT_EQ(engine.stats().drafts.accepted(), engine.stats().drafts.drafted);
  }
}

// A request that reads logits has the host accept its drafts. A wrong row or noise on the device would change them.
TEST_P(Speculation, TheDeviceAcceptsAsTheHostDoes) {
  const auto stats = [&](bool reads_logits) {
    Engine engine(plan(proposers()[2], 4, 128));
    for (int i = 0; i < 8; ++i) {
      Request request{request_number(i).prompt, {.temperature = 0.3F, .seed = i, .max_tokens = 30}};
      if (reads_logits) request.watch = [](int /*position*/, std::span<const float> /*logits*/) {};
      engine.add(std::move(request));
    }
    drain(engine);
    return engine.stats().drafts;
  };
  const DraftStats on_host = stats(true);
  const DraftStats on_device = stats(false);
  EXPECT_GT(on_host.accepted_at[1], 0);
  EXPECT_EQ(on_device.drafted, on_host.drafted);
  EXPECT_EQ(on_device.accepted_at, on_host.accepted_at);
}

// Without batch invariance a GPU checks drafts with other kernels, whose bits differ.
TEST_P(Speculation, GreedyRepliesFollowAFreshPrefill) {
  for (const SpeculationOptions& speculation : proposers()) {
    Plan drafting = plan(speculation, 3, 128, kTarget, "", false);
    Engine engine(std::move(drafting));
    for (int i = 0; i < 6; ++i) engine.add({request_number(i).prompt, {.temperature = 0, .max_tokens = 36}});
    for (const auto& [id, reply] : drain(engine))
      expect_greedy(engine, request_number(static_cast<int>(id)).prompt, reply);
    EXPECT_GT(engine.stats().drafts.accepted(), 0);
  }
}

// The first token comes from the prefill, and is held fixed. The second is that of a checked draft.
TEST_P(Speculation, SampledTokensHaveTheModelsDistribution) {
  constexpr int kDraws = 4000;
  constexpr float kTemperature = 0.4F;
  const Tokens prompt = {5, 9, 5, 9, 5};
  Engine plain(plan({}, 1, 128));
  const std::vector<float> all = logits_of(plain, {5, 9, 5, 9, 5, 9});
  std::vector<float> logits(all.end() - 128, all.end());
  for (float& logit : logits) logit /= kTemperature;

  // Allows token 9 first, and then any.
  class Opening : public TokenConstraint {
    bool fill_mask(std::span<uint32_t> mask) override {
      std::ranges::fill(mask, 0);
      mask[0] = 1U << 9;
      return !opened_;
    }
    void accept(int32_t /*token*/) override { opened_ = true; }
    void mark() override {}
    void rewind() override {}
    bool opened_ = false;
  };
  for (const SpeculationOptions& speculation : proposers()) {
    Engine engine(plan(speculation, 64, 512));
    for (int seed = 0; seed < kDraws; ++seed)
      engine.add({.prompt = prompt,
                  .sampling = {.temperature = kTemperature, .seed = seed, .max_tokens = 3},
                  .constraint = std::make_shared<Opening>()});
    std::array<int, 128> counts{};
    for (const auto& [id, reply] : drain(engine)) ++counts[reply[1]];
    EXPECT_EQ(engine.stats().drafts.drafted, kDraws);
    double chi_square = 0;
    for (int token = 0; token < 128; ++token) {
      const double expected = kDraws * std::exp(logits[token] - log_partition(logits));
      chi_square += std::pow(counts[token] - expected, 2) / expected;
    }
    EXPECT_LT(chi_square, 182);  // the 99.9th percentile for 127 degrees of freedom
  }
}

NYBBLE_TEST_ON_DEVICES(Speculation);

TEST(NgramIndex, FindsWhatASearchDoes) {
  EXPECT_TRUE(rc::check([] {
    const auto tokens = *rc::gen::container<Tokens>(rc::gen::inRange(0, 3));
    const int shortest = *rc::gen::inRange(1, 4);
    const int longest = *rc::gen::inRange(shortest, 7);
    NgramIndex index;
    for (int length = 1; length <= std::ssize(tokens); length += *rc::gen::inRange(1, 4)) {
      const auto known = std::span(tokens).first(length);
      std::optional<int> expected;
      for (int size = std::min(longest, length - 1); size >= shortest && !expected; --size) {
        const auto match = std::ranges::find_end(known.first(length - 1), known.last(size));
        if (!match.empty()) expected = static_cast<int>(match.end() - known.begin());
      }
      RC_ASSERT(index.find(known, shortest, longest) == expected);
    }
  }));
}

}  // namespace
}  // namespace nybble::test
