#include <cmath>
#include <limits>
#include <numeric>

#include "backends/reference/emulation.h"
#include "kernels/rig.h"

namespace nybble::test {
namespace {

// One prompt whose every row is sampled.
Step step_of(std::vector<SamplingRow> sampling) {
  const int rows = static_cast<int>(sampling.size());
  Step step{Pass::kMain,
            std::vector<int32_t>(rows),
            {{.rows = rows}},
            std::vector<int32_t>(2 * ceil_div(rows, kPageTokens)),
            std::vector<int32_t>(rows),
            std::move(sampling)};
  std::iota(step.output_rows.begin(), step.output_rows.end(), 0);
  return step;
}

class Sampling : public DeviceTest {
 protected:
  std::vector<int32_t> sample(const Step& step, const std::vector<float>& logits) {
    const Rig rig(platforms_.front(), {});
    const Matrix matrix = rig.matrix(Element::kF32, static_cast<int>(logits.size()) / step.outputs(), logits);
    return rig.run(step, [&] { rig->sample(matrix); });
  }

  // The share of draws that each token gets.
  std::vector<double> shares(SamplingRow row, const std::vector<float>& probabilities) {
    constexpr int kSteps = 10;
    std::vector<float> logits(kLimits.outputs * probabilities.size());
    for (size_t i = 0; i < logits.size(); ++i) logits[i] = std::log(probabilities[i % probabilities.size()]) + 3;
    std::vector<double> result(probabilities.size());
    for (int step = 0; step < kSteps; ++step) {
      std::vector<SamplingRow> rows(kLimits.outputs, row);
      for (size_t i = 0; i < rows.size(); ++i) rows[i].noise_key = random_bits(step, i);
      for (const int32_t token : sample(step_of(rows), logits)) result.at(token) += 1.0 / (kSteps * kLimits.outputs);
    }
    return result;
  }
};

TEST_P(Sampling, DrawsFromTheFilteredDistribution) {
  const std::vector<float> probabilities = {0.15F, 0.5F, 0.05F, 0.3F};
  const std::vector<std::pair<SamplingRow, std::vector<double>>> cases = {
      {{.temperature = 0}, {0, 1, 0, 0}},
      {{.temperature = 1}, {0.15, 0.5, 0.05, 0.3}},
      {{.temperature = 0.5F}, {0.0616, 0.6849, 0.0068, 0.2466}},
      {{.temperature = 1, .min_p = 0.2F}, {0.1579, 0.5263, 0, 0.3158}},
      {{.temperature = 1, .top_k = 2}, {0, 0.625, 0, 0.375}},
      {{.temperature = 1, .top_k = 99}, {0.15, 0.5, 0.05, 0.3}},
      {{.temperature = 1, .top_p = 0.81F}, {0.1579, 0.5263, 0, 0.3158}},
      {{.temperature = 1, .top_k = 2, .top_p = 0.6F}, {0, 1, 0, 0}},
  };
  for (const auto& [row, expected] : cases) {
    const std::vector<double> actual = shares(row, probabilities);
    // Four standard errors of 7,000 draws.
    for (size_t token = 0; token < expected.size(); ++token) {
      EXPECT_NEAR(actual[token], expected[token], 4 * std::sqrt(expected[token] * (1 - expected[token]) / 7000) + 1e-9);
    }
  }
}

TEST_P(Sampling, DrawsWhatTheEmulationDraws) {
  std::vector<SamplingRow> rows(96);
  for (int i = 0; i < 96; ++i) {
    rows[i] = {.temperature = std::array{0.0F, 0.3F, 1.0F, 1.7F}[i % 4],
               .min_p = i / 4 % 2 == 0 ? 0 : 0.01F,
               .top_k = std::array{0, 1, 40, 5000}[i / 8 % 4],
               .top_p = std::array{1.0F, 0.9F, 0.2F}[i / 32],
               .noise_key = random_bits(7, i)};
  }
  // These logits have many ties.
  const std::vector<float> logits = random_values(rows.size() * kLimits.vocabulary, 8, 2.5F);
  const std::vector<int32_t> tokens = sample(step_of(rows), logits);
  for (size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(tokens[i], reference::draw_token({&logits[i * kLimits.vocabulary], kLimits.vocabulary}, rows[i])) << i;
  }
}

TEST_P(Sampling, AppliesPenaltiesAsVllmDoes) {
  Step step = step_of({{.repetition_penalty = 2},
                       {.repetition_penalty = 2},
                       {.presence_penalty = 1.5F},
                       {.frequency_penalty = 0.5F},
                       {.frequency_penalty = 0.2F}});
  for (SamplingRow& row : step.sampling) {
    step.seen.insert(step.seen.end(), {{.token = 0, .generated = 3}, {.token = 1, .generated = 0}});
    row.seen = {static_cast<int>(step.seen.size()) - 2, static_cast<int>(step.seen.size())};
  }
  EXPECT_EQ(sample(step, {4, 3, 2.5F, -1, -1.2F, -1.5F, 4, 3, 2, 4, 3, 2, 4, 3, 2}),
            (std::vector<int32_t>{2, 2, 1, 1, 0}));
}

TEST_P(Sampling, PenalizesTheTokenThatTheLastStepDrew) {
  const Rig rig(platforms_.front(), {});
  const auto run = [&](const Step& step, const std::vector<float>& logits) {
    const Matrix matrix = rig.matrix(Element::kF32, 3, logits);
    return rig.run(step, [&] { rig->sample(matrix); });
  };
  ASSERT_EQ(run(step_of({{}, {}}), {0, 0, 1, 0, 1, 0}), (std::vector<int32_t>{2, 1}));
  // Token 1 is new to the first row. The second has seen token 2 once before, and the third has only a bias for it.
  Step step = step_of({{.frequency_penalty = 1, .seen = {0, 2}, .logprobs = 0},
                       {.frequency_penalty = 1, .seen = {2, 4}},
                       {.frequency_penalty = 1, .seen = {4, 6}}});
  step.seen = {{0, 1},     {token_sampled_before(1)}, {2, 1}, {token_sampled_before(0)},
               {2, -1, 1}, {token_sampled_before(0)}};
  EXPECT_EQ(run(step, {0, 1.5F, 0, 0, 0.5F, 2, 0, 0.5F, 0}), (std::vector<int32_t>{1, 1, 1}));
  EXPECT_NEAR(rig->scores(0).chosen.logprob, 1.5 - std::log(2 + std::exp(1.5)), 1e-6);
}

TEST_P(Sampling, FiltersWhatAMaskLeavesOfALargeVocabulary) {
  Step step = step_of({{.temperature = 1, .top_k = 5, .noise_key = 1, .mask = 0},
                       {.temperature = 2, .top_p = 0.8F, .noise_key = 2, .mask = 0},
                       {.mask = 0}});
  for (int word = 0; word < kLimits.mask_words(); ++word)
    step.masks.push_back(word / 16 % 3 == 0 ? static_cast<uint32_t>(random_bits(3, word)) : 0);
  std::vector<float> logits = random_values(size_t{3} * kLimits.vocabulary, 4, 2);
  const std::vector<int32_t> tokens = sample(step, logits);
  for (size_t i = 0; i < tokens.size(); ++i) {
    const std::span<float> row(&logits[i * kLimits.vocabulary], kLimits.vocabulary);
    for (size_t token = 0; token < row.size(); ++token) {
      if ((step.masks[token / 32] >> token % 32 & 1) == 0) row[token] = kMaskedLogit;
    }
    EXPECT_EQ(tokens[i], reference::draw_token(row, step.sampling[i])) << i;
  }
}

TEST_P(Sampling, ScoresTokensBeforeBiasesAndMasks) {
  Step step = step_of({{.temperature = 0, .seen = {0, 2}, .logprobs = 20},
                       {.temperature = 9, .top_p = 0.9F, .mask = 0, .logprobs = 0},
                       {.logprobs = 1, .target = 0}});
  step.seen = {{1, -1, kBannedLogit}, {2, -1, 5}};
  step.masks = {0b1000};
  std::vector<float> logits(3 * 4);
  for (int i = 0; i < 3 * 4; ++i) logits[i] = std::log(std::array{0.15F, 0.5F, 0.05F, 0.3F}[i % 4]) + 3;
  const Rig rig(platforms_.front(), {});
  const Matrix matrix = rig.matrix(Element::kF32, 4, logits);
  EXPECT_EQ(rig.run(step, [&] { rig->sample(matrix); }), (std::vector<int32_t>{2, 3, 1}));
  for (const auto& [output, token, probability] : {std::tuple{0, 2, 0.05}, {1, 3, 0.3}, {2, 0, 0.15}}) {
    EXPECT_EQ(rig->scores(output).chosen.token, token);
    EXPECT_NEAR(rig->scores(output).chosen.logprob, std::log(probability), 1e-6);
  }
  EXPECT_EQ(rig->scores(0).count, 4);
  EXPECT_EQ(rig->scores(0).likeliest[1].token, 3);
  EXPECT_TRUE(rig->scores(0).likeliest[3] == rig->scores(0).chosen);
  EXPECT_EQ(rig->scores(2).rank, 3);
}

TEST_P(Sampling, ScoresListedTokensInPlaceOfTheLikeliest) {
  Step step = step_of({{.seen = {0, 1}, .mask = 0, .logprobs = 3, .listed = 1}, {.logprobs = 1}});
  step.seen = {{2, -1, 5}};
  step.masks = {0b0110, 2, 0, 1};
  std::vector<float> logits(2 * 4);
  for (int i = 0; i < 2 * 4; ++i) logits[i] = std::log(std::array{0.15F, 0.5F, 0.05F, 0.3F}[i % 4]) + 3;
  const Rig rig(platforms_.front(), {});
  const Matrix matrix = rig.matrix(Element::kF32, 4, logits);
  EXPECT_EQ(rig.run(step, [&] { rig->sample(matrix); }), (std::vector<int32_t>{2, 1}));
  ASSERT_EQ(rig->scores(0).count, 3);
  for (const auto& [place, token, probability] : {std::tuple{0, 2, 0.05}, {1, 0, 0.15}, {2, 1, 0.5}}) {
    EXPECT_EQ(rig->scores(0).likeliest[place].token, token);
    EXPECT_NEAR(rig->scores(0).likeliest[place].logprob, std::log(probability), 1e-6);
  }
  EXPECT_EQ(rig->scores(1).likeliest[0].token, 1);
}

TEST_P(Sampling, FindsTheLikeliestOfALargeVocabularyWithTies) {
  const std::vector<float> logits = random_values(kLimits.vocabulary, 9, 2.5F);
  const Rig rig(platforms_.front(), {});
  const Matrix matrix = rig.matrix(Element::kF32, kLimits.vocabulary, logits);
  rig.run(step_of({{.logprobs = kMaxLogprobs}}), [&] { rig->sample(matrix); });
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int32_t token) { return logits[token]; });
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  for (int place = 0; place < kMaxLogprobs; ++place) {
    EXPECT_EQ(rig->scores(0).likeliest[place].token, order[place]);
    EXPECT_NEAR(rig->scores(0).likeliest[place].logprob, logits[order[place]] - std::log(total), 1e-5);
  }
}

TEST_P(Sampling, FailsOnlyTheRowsThatAreNotFinite) {
  const float infinity = std::numeric_limits<float>::infinity();
  const Step step = step_of({{}, {}, {.temperature = 1, .top_p = 0.5F}, {.temperature = 1}});
  EXPECT_EQ(sample(step, {0, std::nanf(""), 1, 2, std::nanf(""), 0, -infinity, 0}),
            (std::vector<int32_t>{kNonFiniteLogits, 1, kNonFiniteLogits, kNonFiniteLogits}));
}

NYBBLE_TEST_ON_DEVICES(Sampling);

}  // namespace
}  // namespace nybble::test
