// A model with recurrent layers under everything that moves its state between slots. Its weights are dummies: a wrong
// state changes the KV of the next few tokens, and so the bits of every later score.

#include <fmt/core.h>

#include "engine/requests.h"
#include "kernels/rig.h"

namespace nybble::test {
namespace {

struct HybridSetup {
  int sequences = 1;
  int rows = 700;
  bool caches = false;
  int slots = 0;  // as planned if 0, like the pages
  int pages = 0;
  SpeculationOptions speculation;
  int ranks = 1;
  const char* overrides = "";
  bool is_invariant = true;
};

constexpr int kHybridContext = 1024;
// Which CUDA has tuned kernels for.
constexpr const char* kPublishedHeads = R"({"linear_key_head_dim": 128, "linear_value_head_dim": 128})";

SpeculationOptions hybrid_ngram() {
  return {.method = SpeculationOptions::Method::kNgram, .drafts = 5, .shortest_match = 1, .longest_match = 3};
}
SpeculationOptions hybrid_mtp() { return {.method = SpeculationOptions::Method::kMtp, .drafts = 3}; }

Tokens text_number(int number, int length) {
  Tokens tokens(length);
  for (int i = 0; i < length; ++i) tokens[i] = static_cast<int32_t>(random_bits(number, i) % 128);
  return tokens;
}

// Some drafts are right: the drafter shares the noise of a hot draw, and n-grams match where few tokens are likely.
Request reply_to(Tokens prompt, int seed, int length) {
  Request request{std::move(prompt), {.temperature = 4, .seed = seed, .max_tokens = length}};
  request.sampling.logprobs = 0;
  for (int token = 0; token < 3 && seed % 2 == 1; ++token) request.sampling.logit_bias.emplace_back(token, 50);
  return request;
}

class Hybrid : public DeviceTest {
 protected:
  Plan plan(const HybridSetup& setup) const {
    Plan made = make_plan("tests/engine/hybrid", platforms_.front(),
                          {.checkpoint = {.config_overrides = setup.overrides, .dummy = true},
                           .arithmetic = {.batch_invariant = setup.is_invariant},
                           .max_model_len = kHybridContext,
                           .max_num_batched_tokens = setup.rows,
                           .max_num_seqs = setup.sequences,
                           .prefix_caching = setup.caches,
                           .ranks = {setup.ranks, setup.ranks},
                           .speculation = setup.speculation});
    if (setup.slots > 0) made.memory.state_slots = setup.slots;
    for (KvKind& kind : made.memory.kv_kinds) kind.pages = setup.pages > 0 ? setup.pages : kind.pages;
    return made;
  }

  // Starts of two texts, which end around the borders of pages and of snapshots. The second wave finds the first's.
  static auto replies(Engine& engine) {
    std::map<uint64_t, std::vector<ScoredToken>> all;
    int seed = 0;
    for (const auto& wave : {std::array{1, 240, 33, 300, 257, 64}, {2, 256, 65, 290, 241, 32}}) {
      for (const int length : wave) {
        engine.add(reply_to(text_number(seed / 2 % 2, length), seed, 30 + seed));
        ++seed;
      }
      all.merge(drain_scores(engine));
    }
    return all;
  }

  // Returns what the engine counted.
  SchedulerStats expect_replies(const HybridSetup& setup, const auto& expected) const {
    Engine engine(plan(setup));
    EXPECT_TRUE(replies(engine) == expected)
        << fmt::format("{} sequences, {} rows, {} slots, {} pages, {} drafts", setup.sequences, setup.rows, setup.slots,
                       setup.pages, setup.speculation.drafts);
    return engine.stats();
  }

  auto plain_replies(int ranks = 1, const char* overrides = "") const {
    Engine engine(plan({.ranks = ranks, .overrides = overrides}));
    return replies(engine);
  }
};

TEST_P(Hybrid, TheCacheAndPreemptionChangeNoBit) {
  const auto expected = plain_replies();
  EXPECT_GT(expect_replies({6, 700, true}, expected).prefix_hits, 300);
  EXPECT_GT(expect_replies({4, 37, true}, expected).prefix_hits, 300);
  for (const bool caches : {false, true}) {
    for (const int slots : {kMinStateSlots, 3, 5}) expect_replies({6, 100, caches, slots}, expected);
    EXPECT_GT(expect_replies({6, 100, caches, 0, 12}, expected).preemptions, 0);
    expect_replies({6, 64, caches, 3, 12}, expected);
  }
}

TEST_P(Hybrid, RejectedDraftsChangeNoBit) {
  const auto expected = plain_replies();
  for (const SpeculationOptions& speculation : {hybrid_ngram(), hybrid_mtp()}) {
    for (HybridSetup setup : {HybridSetup{6, 700, true}, {3, 19, false}, {6, 100, true, 6}, {6, 100, true, 0, 12}}) {
      setup.speculation = speculation;
      const DraftStats drafts = expect_replies(setup, expected).drafts;
      EXPECT_GT(drafts.accepted_at[1], 0);
      EXPECT_LT(drafts.accepted(), drafts.drafted);
    }
    expect_replies({6, 100, true, kMinStateSlots, 12, speculation}, expected);
  }
}

TEST_P(Hybrid, AnyMixOfLimitsChangesNoBit) {
  const auto expected = plain_replies();
  const std::array methods = {SpeculationOptions{}, hybrid_ngram(), hybrid_mtp()};
  for (int round = 0; round < (GetParam() == "cpu" ? 40 : 6); ++round) {
    const auto draw = [&](int index, int count) { return static_cast<int>(random_bits(round, index) % count); };
    expect_replies({1 + draw(0, 6), 8 + draw(1, 300), draw(2, 4) > 0, kMinStateSlots + draw(3, 12), 12 + draw(4, 20),
                    methods[draw(5, 3)]},
                   expected);
  }
}

TEST_P(Hybrid, RanksAnswerTheSameUnderAnyLoad) {
  const auto expected = plain_replies(2);
  EXPECT_GT(expect_replies({6, 100, true, 12, 14, hybrid_mtp(), 2}, expected).prefix_hits, 0);
}

TEST_P(Hybrid, HeadsOfThePublishedSizeChangeNoBitEither) {
  const auto expected = plain_replies(1, kPublishedHeads);
  expect_replies({6, 100, true, 12, 14, hybrid_mtp(), 1, kPublishedHeads}, expected);
}

// Without batch invariance CUDA takes prompts in chunks, and their snapshots must serve single tokens and drafts.
TEST_P(Hybrid, GreedyRepliesFollowAFreshPrefill) {
  for (const SpeculationOptions& speculation : {SpeculationOptions{}, hybrid_ngram()}) {
    Engine engine(plan({3, 150, true, 0, 0, speculation, 1, kPublishedHeads, false}));
    const std::array lengths = {70, 257, 5, 66, 290, 258};
    for (const int length : lengths) engine.add({text_number(0, length), {.temperature = 0, .max_tokens = 20}});
    for (const auto& [id, reply] : drain(engine)) expect_greedy(engine, text_number(0, lengths[id]), reply);
    EXPECT_GT(engine.stats().prefix_hits, 0);
  }
}

TEST_P(Hybrid, RunsWithNoAttentionAtAll) {
  constexpr const char* kFirstLayer = R"({"num_hidden_layers": 1})";
  const HybridSetup setup = {.sequences = 6, .rows = 100, .caches = true, .overrides = kFirstLayer};
  EXPECT_GT(expect_replies(setup, plain_replies(1, kFirstLayer)).prefix_hits, 300);
}

TEST_P(Hybrid, ChoicesShareTheirPromptAndNoBit) {
  constexpr int kChoices = 5;
  for (const int length : {20, 96, 301}) {
    const auto choice = [&](int seed) { return reply_to(text_number(3, length), seed, 10); };
    Engine plain(plan({}));
    for (int seed = 0; seed < kChoices; ++seed) plain.add(choice(seed));
    const auto expected = drain_scores(plain);
    for (const HybridSetup& setup :
         {HybridSetup{8, 700, true}, {8, 50, false}, {8, 700, false, 3}, {8, 128, true, 0, 0, hybrid_mtp()}}) {
      Engine engine(plan(setup));
      std::vector<Request> choices;
      choices.reserve(kChoices);
      for (int seed = 0; seed < kChoices; ++seed) choices.push_back(choice(seed));
      engine.add(0, std::move(choices));
      EXPECT_TRUE(drain_scores(engine) == expected) << length << " tokens, " << setup.rows << " rows";
      if (setup.caches) {
        EXPECT_EQ(engine.stats().prefix_hits, (kChoices - 1) * ((length - 1) / kPageTokens * kPageTokens));
      }
    }
  }
}

// A template may keep the reply, or drop it, or rewrite the last tokens of the prompt as Qwen's does with <think>.
TEST_P(Hybrid, ASecondTurnRecomputesAtMost256Tokens) {
  for (const auto& [prompt_length, reply_length] : {std::pair{513, 290}, {255, 20}, {700, 67}}) {
    for (const int kept : {prompt_length + reply_length, prompt_length, prompt_length - 4}) {
      for (const SpeculationOptions& speculation : {SpeculationOptions{}, hybrid_mtp()}) {
        Engine engine(plan({.sequences = 2, .rows = 200, .caches = true, .speculation = speculation}));
        Tokens chat = text_number(4, prompt_length);
        const Tokens reply = generate(engine, reply_to(chat, 0, reply_length));
        chat.insert(chat.end(), reply.begin(), reply.end());
        chat.resize(kept);
        chat.insert(chat.end(), 40, 100);
        engine.add(reply_to(chat, 1, 4));
        const std::vector<ScoredToken> second = drain_scores(engine).begin()->second;
        EXPECT_LE(kept - static_cast<int>(engine.stats().prefix_hits), 256) << prompt_length << ", " << kept;

        Engine plain(plan({}));
        plain.add(reply_to(chat, 1, 4));
        EXPECT_TRUE(second == drain_scores(plain).begin()->second) << prompt_length << ", " << kept;
      }
    }
  }
}

NYBBLE_TEST_ON_DEVICES(Hybrid);

}  // namespace
}  // namespace nybble::test
