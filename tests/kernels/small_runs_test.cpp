// Every OpenCL kernel beside the emulation, on shapes so small that a simulator can run them. test_opencl.py has
// Oclgrind do that.

#include <numeric>

#include "backends/opencl/self_test.h"
#include "backends/opencl/sources.h"
#include "kernels/linear_case.h"
#include "ops/gate/gate.h"
#include "ops/gather_rows/gather_rows.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble::test {
namespace {

using enum Element;
using Values = std::vector<float>;

constexpr int kSmallInputs = 72;

class SmallRuns : public DeviceTest {
 protected:
  // `run` gets each back end, and the name of its kernel.
  void expect_same(const std::string& kernel, FunctionRef<Values(const Rig&, std::string_view)> run,
                   bool integer_dots = false, double tolerance = 1e-5) const {
    const BackendOptions options = {
        .arithmetic = {.float32 = kernel != "opencl_matrix_paged"},
        .limits = {.rows = 40, .sequences = 3, .outputs = 3, .context = 320, .vocabulary = 1100}};
    Platform platform = platforms_.front();
    platform.extensions.integer_dots |= integer_dots;
    const Values expected = run(Rig(create_backend(detect_platform("cpu"), options)), kEmulation);
    EXPECT_LT(worst_row_error(run(Rig(create_backend(platform, options)), kernel), expected, std::ssize(expected)),
              tolerance)
        << kernel;
  }

  void expect_gemm(const LinearLayer& layer, int rows, Tile tile = {}, const char* kernel = "opencl_fused") const {
    SCOPED_TRACE(fmt::format("{}, {} rows", describe(layer), rows));
    const auto run = [&](const Rig& rig, std::string_view name) {
      const auto linear = rig.load(name, layer);
      linear->tiles = everywhere(tile);
      return apply(rig, *linear, layer, random_values(rows * layer.problem.inputs, 1));
    };
    expect_same(kernel, run, layer.problem.scheme.activations && is_integer(layer.problem.scheme.weights.element));
  }
};

TEST_P(SmallRuns, Gemms) {
  std::vector<WeightFormat> formats = packed_formats();
  formats.insert(formats.end(), {{kBF16}, {kF16}, {kF32}});
  for (const WeightFormat& format : formats) {
    const LinearLayer layer = random_layer({format}, {19}, kSmallInputs, Epilogue::kAccumulate, false);
    expect_gemm(layer, 1);
    expect_gemm(layer, 2, {}, "emulation");
  }
  const LinearLayer gated = random_layer({{kInt4, kF16, 32, true}}, {21, 21}, 64, Epilogue::kGated, false);
  expect_gemm(gated, 5);
  for (const Tile tile : {Tile{64, 32}, {128, 64}, {128, 128}}) expect_gemm(gated, 33, tile);
}

// On a GPU it loads a turn ahead, and applies the norm itself.
TEST_P(SmallRuns, GemmOfOneLongRow) {
  for (const WeightFormat& format : {WeightFormat{kInt4, kF16, 16, true}, mx_format(kE2M1)})
    expect_gemm(random_layer({format}, {9, 9}, 1120, Epilogue::kGated, true), 1);
}

// These weights and inputs are exact in bf16.
TEST_P(SmallRuns, GemmOnThePlainMatrixUnit) {
  platforms_.front().extensions.matrix_unit = MatrixUnit::kPlain;
  EXPECT_EQ(opencl::test_matrix_unit(platforms_.front(), opencl::source_of("test_matrix_unit")), SelfTest::kPassed);
  expect_gemm(random_layer({{kBF16}}, {21, 21}, kSmallInputs, Epilogue::kGated, false), 33, {128, 64}, "opencl_matrix");
  // Work-groups split these inputs.
  expect_gemm(random_layer({{kBF16}}, {5}, 4 * kSmallInputs, Epilogue::kAccumulate, false), 5, {}, "opencl_matrix");
}

TEST_P(SmallRuns, GemmOnTheModelOfScaledMfma) {
  platforms_.front().extensions.matrix_unit = MatrixUnit::kPlain;
  EXPECT_EQ(opencl::test_scaled_unit(platforms_.front(), opencl::source_of("test_scaled_unit")), SelfTest::kPassed);
  expect_gemm(random_layer({mx_format(kE5M2), ActivationRounding{kE5M2}}, {5}, kSmallInputs, Epilogue::kStore, false),
              5, {}, "opencl_matrix");
}

TEST_P(SmallRuns, Prologues) {
  std::vector<int32_t> order(kSmallInputs);
  std::iota(order.rbegin(), order.rend(), 0);
  for (const Scheme& scheme :
       {Scheme{{kBF16}, std::nullopt, {random_values(kSmallInputs, 1), Rotation::hadamard(8), order}},
        Scheme{{kBF16}, activation_rounding_named("mxfp4")}, Scheme{{kInt8, kF32}, activation_rounding_named("int8")},
        Scheme{{kInt4, kF16, 32, true}, ActivationRounding{kInt8, ScaleRule::kAbsMax, 32}}})
    expect_gemm(random_layer(scheme, {5}, kSmallInputs, Epilogue::kStore, !scheme.activations), 1);
}

TEST_P(SmallRuns, Experts) {
  const Routing in_groups = {{4, 2, Scoring::kSigmoid, true, 2, 2, 1}, random_values(4, 1, 0.1F)};
  for (const auto& one :
       {std::pair{in_groups, 1}, {in_groups, 5}, {{{4, 2}}, 25}, {{{4, 4, Scoring::kEveryExpert}}, 2}}) {
    const Routing& routing = one.first;
    const int tokens = one.second;
    GroupedLinear grouped{.routing = routing, .reads_tokens = true};
    for (int expert = 0; expert < routing.experts; ++expert)
      grouped.members.push_back(random_layer({{kInt4, kF16, 32, true}}, {9}, 32, Epilogue::kStore, false, expert));
    expect_same("opencl_fused_moe", [&](const Rig& rig, std::string_view kernel) {
      const auto router = rig->load_router(routing);
      const auto linear = rig.load(kernel, grouped);
      const Matrix pairs = rig.poisoned(kF32, tokens * routing.top_k, 9);
      router->route(rig.matrix(kF32, 4, random_values(4 * tokens, 2)), tokens);
      linear->apply(rig.matrix(kF32, 32, random_values(32 * tokens, 3)), pairs, tokens);
      if (routing.scoring == Scoring::kEveryExpert) return rig.read(pairs, tokens * routing.top_k);
      const Matrix sums = rig.poisoned(kF32, tokens, 9);
      router->sum(pairs, sums, tokens);
      return rig.read(sums, tokens);
    });
  }
}

// One page is written, and then stands for all the keys before two far tokens.
Values attend_twice(const Rig& rig, std::string_view kernel, const AttentionLayer& layer) {
  const std::vector<Step> steps = {
      {.tokens = std::vector<int32_t>(kPageTokens), .sequences = {{.rows = kPageTokens}}, .pages = {0}},
      {.tokens = {0, 0}, .sequences = {{.rows = 2, .first_position = 288}}, .pages = {0, 0, 0, 0, 0, 0, 0, 0, 0, 1}}};
  const auto attention = rig.load(kernel, layer);
  attention->allocate_cache(2);
  const int columns = layer.problem.input_columns();
  const Matrix output = rig.poisoned(kF32, kPageTokens, layer.problem.output_columns());
  for (const Step& step : steps) {
    const Matrix qkv = rig.matrix(kF32, columns, random_values(step.rows() * columns, 2));
    rig.run(step, [&] { attention->apply(qkv, output); });
  }
  return rig.read(output, kPageTokens);
}

TEST_P(SmallRuns, Attention) {
  const RmsNorm norm{random_values(12, 1), 1e-6F};
  const std::vector<AttentionLayer> layers = {
      {.problem = {3, 1, 12}, .rope = {{0.3F, 0.01F}}, .query_norm = norm, .sinks = {1, 2, 3}},
      {.problem = {.heads = 1, .kv_heads = 1, .head_dim = 12, .window = 5, .latent = true, .fp8 = true}},
      {.problem = {1, 1, 8, 0, false, {12, 64, 2, 1}}, .index_key_norm = norm}};
  for (const AttentionLayer& layer : layers) {
    for (const char* kernel : {"opencl_paged", "emulation"})
      expect_same(kernel, [&](const Rig& rig, std::string_view name) { return attend_twice(rig, name, layer); });
  }
}

TEST_P(SmallRuns, AttentionOnThePlainMatrixUnit) {
  platforms_.front().extensions.matrix_unit = MatrixUnit::kPlain;
  const AttentionLayer layer = {.problem = {1, 1, 12, 40}};
  const auto run = [&](const Rig& rig, std::string_view name) { return attend_twice(rig, name, layer); };
  expect_same("opencl_matrix_paged", run, false, kBf16AttentionTolerance);
}

TEST_P(SmallRuns, RowsAndSampling) {
  constexpr int kTokens = 1100;
  const LinearLayer table = random_layer({{kBF16}}, {40}, 2 * kTokens, Epilogue::kStore, false);
  const Step step{.tokens = {7, 39, 40},
                  .sequences = {{.rows = 3}},
                  .pages = {0},
                  .output_rows = {0, 1},
                  .sampling = {{1, 0.01F, 50, 0.9F, 1.2F, 0.1F, 0.1F, {0, 2}, 5, 0, 2}, {.logprobs = 0, .target = 9}},
                  .seen = {{1, 2, 3}, {4, -1, kBannedLogit}},
                  .masks = std::vector<uint32_t>(ceil_div(kTokens, 32), 0xFFFF00FF)};
  expect_same("opencl_fused", [&](const Rig& rig, std::string_view kernel) {
    const auto linear = rig.load(kernel, table);
    const Matrix rows = rig.poisoned(kF32, 3, 2 * kTokens);
    const Matrix outputs = rig.poisoned(kF32, 2, 2 * kTokens);
    const Matrix logits = rig.poisoned(kF32, 2, kTokens);
    const auto load = [&](auto op, int input_columns, int output_columns) {
      return rig->load_portable({std::make_shared<decltype(op)>(std::move(op)), {{input_columns}}, {output_columns}});
    };
    const auto gather = load(GatherRowsOp(), 2 * kTokens, 2 * kTokens);
    const auto gate = load(GateOp({}), 2 * kTokens, kTokens);
    const auto norm = load(RmsNormOp({random_values(kTokens, 1), 1e-12F}), kTokens, kTokens);
    const std::vector<int32_t> tokens = rig.run(step, [&] {
      linear->look_up(rows, 0);
      gather->apply({{&rows, 1}, outputs, 2});
      gate->apply({{&outputs, 1}, logits, 2});
      norm->apply({{&logits, 1}, logits, 2});
      rig->sample(logits);
    });
    return Values{static_cast<float>(tokens[0]) / 100, static_cast<float>(tokens[1]) / 100,
                  rig->scores(0).chosen.logprob, rig->scores(0).likeliest[1].logprob, rig->scores(1).chosen.logprob};
  });
}

// Row i of the logits names token i. The first step samples 2, so of the drafts 2, 1 and 2 only the first is accepted.
TEST_P(SmallRuns, AcceptedDraftsMoveAnOutputOn) {
  constexpr int kRows = 4;
  Values one_hot(size_t{kRows} * kRows);
  for (int row = 0; row < kRows; ++row) one_hot[row * kRows + row] = 1;
  const Step first{.tokens = std::vector<int32_t>(kRows),
                   .sequences = {{.rows = kRows}},
                   .pages = {0},
                   .output_rows = {2},
                   .sampling = {{}}};
  Step second = first;
  second.output_rows = {0};
  second.checks = {{.draft = 2}, {.draft = 1}, {.draft = 2}};
  const Rig rig(create_backend(platforms_.front(),
                               {.arithmetic = {.float32 = true},
                                .limits = {.rows = kRows, .context = kRows, .vocabulary = kRows, .drafts = 3}}));
  const auto gather = rig->load_portable({std::make_shared<GatherRowsOp>(), {{kRows}}, {kRows}});
  const Matrix rows = rig.matrix(kF32, kRows, one_hot);
  const Matrix logits = rig.poisoned(kF32, 1, kRows);
  const auto sample = [&] {
    gather->apply({{&rows, 1}, logits, 1});
    rig->sample(logits);
  };
  EXPECT_EQ(rig.run(first, sample), std::vector{2});
  EXPECT_EQ(rig.run(second, sample), std::vector{1});
}

NYBBLE_TEST_ON(SmallRuns, "opencl");

}  // namespace
}  // namespace nybble::test
