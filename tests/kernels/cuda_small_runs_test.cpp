// CUDA's GEMMs and attention beside the emulation, in each regime but on shapes so small that compute-sanitizer's
// racecheck gets through them. docs/development.md has the command.

#include <cmath>

#include "kernels/linear_case.h"

namespace nybble::test {
namespace {

class CudaSmallRuns : public DeviceTest {
 protected:
  // Calls `check` for each tuned kernel that takes the problem, with and without batch invariance.
  template <typename Problem>
  void for_each_kernel(const std::vector<Kernel<Problem>>& table, const Problem& problem,
                       FunctionRef<void(const Rig&, const std::string&)> check) const {
    for (const bool invariant : {false, true}) {
      for (const std::string& kernel : accepting(table, platforms_.front(), problem, {.batch_invariant = invariant})) {
        SCOPED_TRACE(kernel + (invariant ? ", invariant" : ""));
        if (kernel != kEmulation) check((invariant ? invariant_ : plain_).value(), kernel);
      }
    }
  }

  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    plain_.emplace(platforms_.front(), Arithmetic{});
    invariant_.emplace(platforms_.front(), Arithmetic{.batch_invariant = true});
  }

  const Rig oracle_{detect_platform("cpu"), {}, 2, /*bf16_queries=*/true};
  std::optional<Rig> plain_;
  std::optional<Rig> invariant_;
};

// Each kind of tensor core and of prologue.
std::vector<Scheme> few_schemes() {
  using enum Element;
  return {{{kBF16}},
          {{kInt4, kF16, 128, true}},
          {mx_format(kE2M1), ActivationRounding{kE2M1, ScaleRule::kEven}},
          {{kE4M3, kF32, 128, false, 128}, ActivationRounding{kE4M3, ScaleRule::kAbsMax, 128}},
          {{kE4M3, kF32}, activation_rounding_named("fp8")},
          {{kInt8, kF32}, activation_rounding_named("int8")}};
}

TEST_P(CudaSmallRuns, Gemms) {
  for (const Scheme& scheme : few_schemes()) {
    const LinearLayer layer = random_layer(scheme, {40}, 2048, Epilogue::kStore, !scheme.activations);
    for (const int rows : {1, 2, 9, 17, 140}) {
      const std::vector<float> input = random_values(size_t{1} * rows * layer.problem.inputs, 1);
      const std::vector<float> expected = apply(oracle_, *oracle_.load(kEmulation, layer), layer, input);
      for_each_kernel(kernel_table().linear, layer.problem, [&](const Rig& rig, const std::string& kernel) {
        EXPECT_LT(worst_row_error(apply(rig, *rig.load(kernel, layer), layer, input), expected, 40),
                  tolerance(platforms_.front(), layer))
            << describe(layer) << ", " << rows << " rows";
      });
    }
  }
}

TEST_P(CudaSmallRuns, Experts) {
  constexpr int kOutputs = 40;
  constexpr int kInputs = 256;
  const Routing routing = {{4, 2}};
  for (const Scheme& scheme : few_schemes()) {
    GroupedLinear grouped{.routing = routing, .reads_tokens = true};
    for (int expert = 0; expert < routing.experts; ++expert)
      grouped.members.push_back(random_layer(scheme, {kOutputs}, kInputs, Epilogue::kStore, false, expert));
    for (const size_t tokens : {1, 5, 30, 70}) {
      const auto run = [&](const Rig& rig, std::string_view kernel) {
        const int count = static_cast<int>(tokens);
        const auto router = rig->load_router(routing);
        const auto linear = rig.load(kernel, grouped);
        const Matrix pairs = rig.poisoned(rig->activation_type(), count * routing.top_k, kOutputs);
        const Matrix sums = rig.poisoned(rig->activation_type(), count, kOutputs);
        router->route(rig.matrix(Element::kF32, routing.experts, random_values(routing.experts * tokens, 2)), count);
        linear->apply(rig.matrix(rig->activation_type(), kInputs, random_values(kInputs * tokens, 3)), pairs, count);
        router->sum(pairs, sums, count);
        return rig.read(sums, count);
      };
      const std::vector<float> expected = run(oracle_, kEmulation);
      for_each_kernel(kernel_table().experts, grouped.problem(), [&](const Rig& rig, const std::string& kernel) {
        EXPECT_LT(worst_row_error(run(rig, kernel), expected, kOutputs),
                  tolerance(platforms_.front(), grouped.member(0)))
            << describe(grouped.member(0)) << ", " << tokens << " tokens";
      });
    }
  }
}

// One page is written, and then stands for all the keys before a far token, and before a chunk that follows that.
TEST_P(CudaSmallRuns, Attention) {
  constexpr int kFarPages = 34;
  constexpr int kFar = kFarPages * kPageTokens;
  std::vector<int32_t> pages(kFarPages);
  pages.push_back(1);
  const std::vector<Step> steps = {
      {.tokens = std::vector<int32_t>(kPageTokens), .sequences = {{.rows = kPageTokens}}, .pages = {0}},
      {.tokens = {0}, .sequences = {{.rows = 1, .first_position = kFar}}, .pages = pages},
      {.tokens = {0}, .sequences = {{.rows = 1, .first_position = kFar + 1}}, .pages = pages},
      {.tokens = {0, 0, 0}, .sequences = {{.rows = 3, .first_position = kFar + 2}}, .pages = pages}};
  for (const AttentionProblem& shape :
       std::vector<AttentionProblem>{{3, 1, 64},
                                     {3, 1, 128},
                                     {2, 1, 256},
                                     {2, 1, 512},
                                     {3, 1, 576, 0, true},
                                     {2, 1, 128, 0, false, {32, 128, 3, 1}},
                                     {.heads = 2, .kv_heads = 1, .head_dim = 128, .fp8 = true}}) {
    const AttentionLayer layer{shape, 1 / std::sqrt(static_cast<float>(shape.head_dim))};
    const auto run = [&](const Rig& rig, std::string_view kernel) {
      const auto attention = rig.load(kernel, layer);
      attention->allocate_cache(kFarPages + 1);
      std::vector<float> all;
      for (const Step& step : steps) {
        const size_t values = size_t{1} * step.rows() * shape.input_columns();
        const Matrix qkv = rig.matrix(rig->activation_type(), shape.input_columns(), random_values(values, all.size()));
        const Matrix output = rig.poisoned(rig->activation_type(), step.rows(), shape.output_columns());
        rig.run(step, [&] { attention->apply(qkv, output); });
        std::ranges::copy(rig.read(output, step.rows()), std::back_inserter(all));
      }
      return all;
    };
    const std::vector<float> expected = run(oracle_, kEmulation);
    for_each_kernel(kernel_table().attention, shape, [&](const Rig& rig, const std::string& kernel) {
      EXPECT_LT(worst_row_error(run(rig, kernel), expected, shape.output_columns()), shape.fp8 ? 0.02 : 0.012)
          << "heads of " << shape.head_dim;
    });
  }
}

NYBBLE_TEST_ON(CudaSmallRuns, "cuda");

}  // namespace
}  // namespace nybble::test
