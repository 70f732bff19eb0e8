#include <cmath>
#include <numeric>
#include <random>

#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

using enum Element;

constexpr int kGroupedExperts = 6;
constexpr int kTopK = 3;
constexpr int kForeign = 2;  // belongs to another grouped GEMM
constexpr int kPopular = 4;  // every token's first choice
constexpr int kMaxTokens = 330;

// The expert of each pair. No token chooses the last.
int expert_of(int pair) {
  const int token = pair / kTopK;
  return pair % kTopK == 0 ? kPopular : (token + (pair % kTopK - 1) * (1 + token % 3)) % 4;
}

// Stored scales, matrices and orders differ from expert to expert.
Scheme scheme_of(Scheme scheme, int expert, int inputs) {
  if (scheme.activations && scheme.activations->has_stored_scale())
    scheme.activations->stored_scale *= 1 + 0.3F * expert;
  if (const auto& rotation = scheme.transform.rotation; rotation && rotation->sylvester() == 1) {
    const int size = rotation->size();
    scheme.transform.rotation = Rotation::of_matrix(size, 1 / std::sqrt(size), [&](int row, std::span<float> values) {
      std::ranges::copy(random_values(size, 100 * expert + row), values.begin());
    });
  }
  if (!scheme.transform.order.empty()) {
    scheme.transform.order.resize(inputs);
    std::iota(scheme.transform.order.begin(), scheme.transform.order.end(), 0);
    std::shuffle(scheme.transform.order.begin(), scheme.transform.order.end(), std::mt19937(expert));
  }
  return scheme;
}

std::vector<GroupedLinear> odd_groups() {
  std::vector<Scheme> all = schemes();
  const Rotation tuned = Rotation::of_matrix(
      32, 1, [](int row, std::span<float> values) { std::iota(values.begin(), values.end(), row); });
  all.push_back({mx_format(kE2M1), activation_rounding_named("mxfp4"), {.rotation = Rotation::hadamard(32)}});
  all.push_back({mx_format(kE2M1), {}, {.rotation = tuned}});
  all.push_back({{kInt4, kF16, 32, true}, {}, {.order = {0}}});
  std::vector<GroupedLinear> groups;
  for (const Scheme& scheme : all) {
    for (const bool first : {true, false}) {
      GroupedLinear& grouped = groups.emplace_back(
          GroupedLinear{.members = std::vector<LinearLayer>(kGroupedExperts), .routing = {{{kGroupedExperts, kTopK}}}});
      // From 512 inputs up, a GPU splits the sums of a single layer, and not those of experts.
      const int inputs = first ? 160 : (scheme.transform.empty() ? 328 : 448);
      for (int expert = 0; expert < kGroupedExperts; ++expert) {
        LinearLayer layer =
            random_layer(scheme_of(scheme, expert, inputs), first ? std::vector{52, 52} : std::vector{131}, inputs,
                         first ? Epilogue::kGated : Epilogue::kStore, first, expert);
        layer.problem.gating = {1.702F, 1.5F, 1};
        grouped.norm = std::exchange(layer.norm, std::nullopt);
        if (expert != kForeign) grouped.members[expert] = std::move(layer);
      }
    }
  }
  return groups;
}

std::vector<float> inputs_for(const GroupedLinear& grouped, int tokens) {
  return random_values(size_t{1} * tokens * kTopK / grouped.pairs_an_input() * grouped.problem().inputs, 3);
}

// The rows of the grouped GEMM's own pairs. Fails the test if any other value is written.
std::vector<float> apply(const Rig& rig, Linear& kernel, const GroupedLinear& grouped, int tokens) {
  std::vector<float> logits(size_t{1} * tokens * kGroupedExperts);
  for (int pair = 0; pair < tokens * kTopK; ++pair)
    logits[pair / kTopK * kGroupedExperts + expert_of(pair)] = kTopK - pair % kTopK;
  const auto router = rig->load_router(grouped.routing.value());
  router->route(rig.matrix(kF32, kGroupedExperts, logits), tokens);

  const int columns = grouped.problem().output_columns();
  const Matrix frame = rig.poisoned(rig->activation_type(), tokens * kTopK + 1, columns + 8);
  kernel.apply(
      rig.matrix(grouped.norm ? kF32 : rig->activation_type(), grouped.problem().inputs, inputs_for(grouped, tokens)),
      frame.slice({0, columns}), tokens);
  const std::vector<float> framed = rig.read(frame, tokens * kTopK + 1);
  std::vector<float> own;
  int stray = 0;
  for (int i = 0; i < std::ssize(framed); ++i) {
    const int pair = i / frame.columns;
    if (pair < tokens * kTopK && expert_of(pair) != kForeign && i % frame.columns < columns) {
      own.push_back(framed[i]);
    } else {
      stray += std::isnan(framed[i]) ? 0 : 1;
    }
  }
  EXPECT_EQ(stray, 0) << "values written outside the grouped GEMM's own rows";
  return own;
}

class ExpertKernels : public DeviceTest {
 protected:
  void for_each_kernel(const GroupedLinear& grouped, const Arithmetic& arithmetic,
                       FunctionRef<void(const Platform&, const std::string&)> check) {
    for (const Platform& platform : platforms_) {
      const std::vector<std::string> kernels =
          accepting(kernel_table().experts, platform, grouped.problem(), arithmetic);
      EXPECT_TRUE(!kernels.empty() && kernels.front() != kEmulation)
          << "no fast kernel for " << describe(grouped.member(0));
      for (const std::string& kernel : kernels) {
        SCOPED_TRACE(fmt::format("{} {}: {}", kernel, platform.simd, describe(grouped.member(0))));
        check(platform, kernel);
      }
    }
  }
};

TEST_P(ExpertKernels, MatchTheEmulationOnOddShapes) {
  const Arithmetic arithmetic{.may_approximate = false};
  const Rig oracle(detect_platform("cpu"), {});
  for (const GroupedLinear& grouped : odd_groups()) {
    const std::vector<float> expected = apply(oracle, *oracle.load(kEmulation, grouped), grouped, kMaxTokens);
    for_each_kernel(grouped, arithmetic, [&](const Platform& platform, const std::string& kernel) {
      const Rig rig(platform, arithmetic);
      const auto linear = rig.load(kernel, grouped);
      for (const int tokens : {1, 2, 7, 12, 30, 70, 150, 240, kMaxTokens}) {
        const std::vector<float> actual = apply(rig, *linear, grouped, tokens);
        const std::vector<float> wanted(expected.begin(), expected.begin() + std::ssize(actual));
        EXPECT_LT(worst_row_error(actual, wanted, grouped.problem().output_columns()),
                  tolerance(platform, grouped.member(0)))
            << tokens << " tokens";
        for (const Tile tile : linear->legal_tiles(tokens)) {
          linear->tiles = everywhere(tile);
          EXPECT_TRUE(apply(rig, *linear, grouped, tokens) == actual) << tokens << " tokens, " << to_string(tile);
        }
      }
    });
  }
}

// This also holds a kernel that rounds inputs of its own accord to the sharper test of its dense twin.
TEST_P(ExpertKernels, GiveEachPairTheBitsOfItsExpertAlone) {
  const Arithmetic arithmetic{.batch_invariant = true};
  for (const GroupedLinear& grouped : odd_groups()) {
    for_each_kernel(grouped, arithmetic, [&](const Platform& platform, const std::string& kernel) {
      if (kernel == kEmulation) return;
      constexpr int kTokens = 41;
      const Rig rig(platform, arithmetic, 3);
      const std::vector<float> inputs = inputs_for(grouped, kTokens);
      std::vector<std::vector<float>> alone(kGroupedExperts);
      for (const int expert : grouped.present()) {
        const LinearLayer layer = grouped.member(expert);
        alone[expert] = test::apply(rig, *rig.load(kernel.substr(0, kernel.rfind('_')), layer), layer, inputs);
      }
      const int columns = grouped.problem().output_columns();
      std::vector<float> expected;
      for (int pair = 0; pair < kTokens * kTopK; ++pair) {
        if (expert_of(pair) == kForeign) continue;
        const float* row = &alone[expert_of(pair)][size_t{1} * (pair / grouped.pairs_an_input()) * columns];
        expected.insert(expected.end(), row, row + columns);
      }
      const auto linear = rig.load(kernel, grouped);
      for (const int tokens : {1, 5, kTokens}) {
        const std::vector<float> actual = apply(rig, *linear, grouped, tokens);
        EXPECT_TRUE(std::equal(actual.begin(), actual.end(), expected.begin())) << tokens << " tokens";
      }
    });
  }
}

NYBBLE_TEST_ON_DEVICES(ExpertKernels);

}  // namespace
}  // namespace nybble::test
