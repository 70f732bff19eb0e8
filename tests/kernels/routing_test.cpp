#include <gmock/gmock.h>

#include <cmath>

#include "formats/derived_weights.h"
#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

using enum Element;
using testing::FloatNear;
using testing::Pointwise;

// Each token's weight for every expert, read from a layer whose expert e puts out the e-th unit vector.
std::vector<float> weights_of(const Platform& platform, const Routing& routing, const std::vector<float>& logits) {
  constexpr int kInputs = 32;
  const int experts = routing.members();
  const int tokens = static_cast<int>(logits.size()) / experts;
  GroupedLinear grouped{.routing = routing};
  for (int expert = 0; expert < experts; ++expert) {
    std::vector<float> unit(experts);
    unit[expert] = 1;
    grouped.members.push_back(
        {{{}, experts, kInputs},
         {{std::make_shared<ComputedWeights>(kBF16, experts, kInputs, [](Range, float*) {}), unit}}});
  }
  const Rig rig(platform, {});
  const auto router = rig->load_router(routing);
  const auto linear = rig.load(select_experts(kernel_table(), platform, grouped.problem(), {}, {}).kernel, grouped);
  const Matrix outputs = rig.poisoned(rig->activation_type(), tokens * routing.places(), experts);
  const Matrix sums = rig.matrix(kF32, experts, std::vector<float>(logits.size()));
  router->route(rig.matrix(kF32, experts, logits), tokens);
  linear->apply(
      rig.matrix(rig->activation_type(), kInputs, std::vector<float>(size_t{kInputs} * tokens * routing.places())),
      outputs, tokens);
  router->combine(outputs, sums, tokens);
  return rig.read(sums, tokens);
}

class Routers : public DeviceTest {
 protected:
  std::vector<float> weights(const Routing& routing, const std::vector<float>& logits) const {
    return weights_of(platforms_.front(), routing, logits);
  }
};

TEST_P(Routers, WeighTheBestByTheirScores) {
  const std::vector<float> logits = {0, std::log(3.0F), 0, std::log(5.0F)};
  EXPECT_THAT(weights({{4, 2}}, logits), Pointwise(FloatNear(1e-6), {0.0F, 0.375F, 0.0F, 0.625F}));
  // Of equals, the first.
  EXPECT_THAT(weights({{4, 3, Scoring::kSoftmax, false}}, logits),
              Pointwise(FloatNear(1e-6), {0.1F, 0.3F, 0.0F, 0.5F}));
  // The bias chooses, and does not weigh.
  EXPECT_THAT(weights({{4, 2, Scoring::kSigmoid, true, 2.5F}, {0, 0, 1, -1}}, logits),
              Pointwise(FloatNear(1e-6), {0.0F, 1.5F, 1.0F, 0.0F}));
  // The best expert is in the worse group.
  EXPECT_THAT(weights({{4, 1, Scoring::kSigmoid, false, 1, 2, 1}, {0.2F, 0, 0, 0}}, logits),
              Pointwise(FloatNear(1e-6), {0.0F, 0.75F, 0.0F, 0.0F}));
}

TEST_P(Routers, MatchTheEmulationAtTheSizesOfRealModels) {
  const std::vector<Routing> routings = {{{32, 4}},
                                         {{128, 8, Scoring::kSoftmax, false}},
                                         {{384, 8, Scoring::kSigmoid, true, 2.827F}, random_values(384, 1, 0.1F)},
                                         {{256, 8, Scoring::kSigmoid, true, 2.5F, 8, 4}, random_values(256, 2, 0.1F)},
                                         {{33, 32}},
                                         {{1, 1}}};
  for (const Routing& routing : routings) {
    for (const int tokens : {1, 2, 9, 70, 601}) {
      const std::vector<float> logits = random_values(size_t{1} * tokens * routing.experts, tokens, 2);
      EXPECT_LT(
          worst_row_error(weights(routing, logits), weights_of({.name = "the host"}, routing, logits), routing.experts),
          1e-5)
          << routing.experts << " experts, " << tokens << " tokens";
    }
  }
}

TEST_P(Routers, GiveEveryTokenToASharedExpert) {
  if (GetParam() == "opencl") GTEST_SKIP() << "OpenCL runs a shared expert apart";
  const std::vector<float> logits = {0, std::log(3.0F), -1, std::log(4.0F)};
  EXPECT_THAT(weights({{.experts = 3, .top_k = 2, .shared = SharedExpert::kWhole}}, logits),
              Pointwise(FloatNear(1e-6), {0.25F, 0.75F, 0.0F, 1.0F}));
  EXPECT_THAT(weights({{.experts = 3, .top_k = 2, .shared = SharedExpert::kGated}}, logits),
              Pointwise(FloatNear(1e-6), {0.25F, 0.75F, 0.0F, 0.8F}));
  const Routing routing = {{.experts = 256, .top_k = 8, .shared = SharedExpert::kGated}};
  for (const int tokens : {1, 2, 9, 70, 601}) {
    const std::vector<float> many = random_values(size_t{257} * tokens, tokens, 2);
    EXPECT_LT(worst_row_error(weights(routing, many), weights_of({.name = "the host"}, routing, many), 257), 1e-5)
        << tokens;
  }
}

// The residual stream after a router, its experts and their sum, twice over, so that the second finds what the first
// has left in the scratch.
std::vector<float> after_routing(const Platform& platform, const Routing& routing, int inputs, int tokens,
                                 bool is_fused) {
  constexpr int kHidden = 61;
  constexpr int kChannels = 96;
  const LinearLayer gate = random_layer({}, {routing.members()}, inputs, Epilogue::kStore, true);
  GroupedLinear down{.routing = routing};
  for (int expert = 0; expert < routing.members(); ++expert)
    down.members.push_back(random_layer({mx_format(kE2M1)}, {kHidden}, kChannels, Epilogue::kStore, false, expert));
  const size_t count = tokens;
  const Rig rig(platform, {});
  const auto router = rig->load_router(routing);
  const auto scores = rig.load(select_linear(kernel_table(), platform, gate.problem, {}, {}).kernel, gate);
  const auto experts = rig.load(select_experts(kernel_table(), platform, down.problem(), {}, {}).kernel, down);
  const Matrix residual = rig.matrix(kF32, kHidden, random_values(count * kHidden, 1, 0.1F));
  for (int round = 0; round < 2; ++round) {
    const Matrix input = rig.matrix(kF32, inputs, random_values(count * inputs, 2 + round));
    const Matrix gated =
        rig.matrix(rig->activation_type(), kChannels, random_values(count * kChannels * routing.places(), round));
    const Matrix logits = rig.poisoned(kF32, tokens, routing.members());
    const Matrix outputs = rig.poisoned(rig->activation_type(), tokens * routing.places(), kHidden);
    EXPECT_EQ(router->multiply_and_route(*scores, input, logits, tokens), is_fused);
    if (!is_fused) {
      scores->apply(input, logits, tokens);
      router->route(logits, tokens);
    }
    experts->apply(gated, outputs, tokens);
    router->combine(outputs, residual, tokens);
  }
  return rig.read(residual, tokens);
}

TEST_P(Routers, FuseWithTheGemmOfAFewTokens) {
  if (platforms_.front().compute_capability != 90) GTEST_SKIP() << "only CUDA does, on sm_90";
  const Routing with_shared{{.experts = 256, .top_k = 8, .shared = SharedExpert::kGated}};
  const Routing in_groups{{600, 17, Scoring::kSigmoid, true, 2.5F, 8, 4}, random_values(600, 2, 0.1F)};
  for (const auto& [routing, inputs, max_tokens] :
       {std::tuple(Routing{{32, 4}}, 2880, 16), std::tuple(Routing{{1, 1}}, 64, 16), std::tuple(with_shared, 2048, 9),
        std::tuple(in_groups, 8256, 3)}) {
    for (const int tokens : {1, 2, max_tokens}) {
      const std::vector<float> expected = after_routing({.name = "the host"}, routing, inputs, tokens, false);
      const std::vector<float> found = after_routing(platforms_.front(), routing, inputs, tokens, true);
      EXPECT_LT(worst_row_error(found, expected, std::ssize(expected) / tokens), 0.005)
          << routing.experts << " experts, " << tokens << " tokens";
    }
  }
}

TEST_P(Routers, KeepANonFiniteLogitInItsOwnToken) {
  for (const Routing& routing : {Routing{{8, 2}}, Routing{{8, 2, Scoring::kSigmoid, true, 1, 4, 2}}}) {
    std::vector<float> logits = random_values(3 * 8, 1);
    logits[8 + 5] = std::nanf("");
    const std::vector<float> sums = weights(routing, logits);
    for (int i = 0; i < 3 * 8; ++i) EXPECT_EQ(std::isfinite(sums[i]), i / 8 != 1) << i;
  }
}

NYBBLE_TEST_ON_DEVICES(Routers);

}  // namespace
}  // namespace nybble::test
