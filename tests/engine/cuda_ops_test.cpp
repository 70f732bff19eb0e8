// CUDA's kernels for sparse attention, recurrent layers and hyper-connections. They take only the widths of real
// models, which are too much for the examples that every back end runs.

#include <cmath>

#include "backends/registry/registry.h"
#include "kernels/rig.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/gated_pool/gated_pool.h"
#include "ops/gated_read/gated_read.h"
#include "ops/gated_write/gated_write.h"
#include "ops/grouped_rms_norm/grouped_rms_norm.h"
#include "ops/hyper_write/hyper_write.h"
#include "ops/indexer/indexer.h"
#include "ops/kimi_delta_rule/kimi_delta_rule.h"
#include "ops/op_chain.h"
#include "ops/rms_norm/rms_norm.h"
#include "ops/rotary/rotary.h"
#include "ops/selective_scan/selective_scan.h"
#include "ops/sigmoid_gate/sigmoid_gate.h"
#include "ops/sparse_gqa/sparse_gqa.h"
#include "ops/sparse_mla/sparse_mla.h"
#include "tools/verify/op_checks.h"

namespace nybble::test {
namespace {

std::vector<float> wave(int count, float middle = 0, float height = 1) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = middle + height * std::sin(static_cast<float>(i));
  return values;
}

template <typename T>
OpProblem problem_for(T op, std::vector<OperandShape> inputs, OperandShape output) {
  return {std::make_shared<T>(std::move(op)), std::move(inputs), output};
}

OpProblem turn_of_last_channels(int heads, int dim, int pairs) {
  RotaryOp rotary({wave(pairs), 1.2F}, dim, true);
  rotary.first_channel = dim - 2 * pairs;
  rotary.earlier = 3;
  return problem_for(rotary, {}, {heads * dim});
}

OpProblem norm_of_heads(int heads, int dim, bool reads_fp32) {
  return problem_for(RmsNormOp({wave(dim, 1), 0.1F}), {{heads * dim, reads_fp32}}, {heads * dim});
}

OpProblem convolution(int channels, bool biased) {
  return problem_for(CausalConvOp(wave(4 * channels), 4, wave(biased ? channels : 0)), {{channels}}, {channels});
}

class CudaOps : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (GetParam() != "cuda") GTEST_SKIP() << "these kernels are CUDA's";
  }

  void check(std::string_view kernel, const OpProblem& problem) const {
    for (const Arithmetic& arithmetic : {Arithmetic{}, Arithmetic{.batch_invariant = true}}) {
      const OpSlot slot{"", problem, select_op(kernel_table(), platforms_.front(), problem, arithmetic, {})};
      ASSERT_EQ(slot.selection.kernel, kernel) << problem.op->describe();
      EXPECT_LE(op_error(slot, platforms_.front(), arithmetic), slot.selection.tolerance)
          << problem.op->name() << " " << problem.op->describe() << ", " << problem.output.columns << " columns"
          << (arithmetic.batch_invariant ? ", batch-invariant" : "");
    }
  }
  bool is_hopper() const { return platforms_.front().compute_capability == 90; }
};

// The longest list takes two rounds, and names entries more than once.
TEST_P(CudaOps, SparseMlaOverLists) {
  if (!is_hopper()) GTEST_SKIP() << "needs sm_90";
  for (const auto& [dim, heads, listed] :
       {std::tuple(576, 67, 75), std::tuple(512, 3, 2400), std::tuple(576, 17, 301)}) {
    check("cuda_sparse_mla",
          problem_for(SparseMlaOp(dim, 0.1F, 0), {{heads * dim}, {listed, true, 150}, {dim}}, {heads * dim}));
  }
}

TEST_P(CudaOps, SparseGqa) {
  if (!is_hopper()) GTEST_SKIP() << "needs sm_90";
  constexpr int kDim = 256;
  for (const auto& [heads, kv_heads, listed] :
       {std::tuple(24, 2, 301), std::tuple(57, 3, 75), std::tuple(1, 1, 2400)}) {
    check("cuda_sparse_gqa", problem_for(SparseGqaOp(kv_heads, kDim, 0.1F, 0),
                                         {{heads * kDim}, {listed, true, 150}, {2 * kv_heads * kDim}}, {heads * kDim}));
  }
}

TEST_P(CudaOps, SparseMlaOverWindowsAndPools) {
  if (!is_hopper()) GTEST_SKIP() << "needs sm_90";
  constexpr int kDim = 512;
  constexpr int kHeads = 21;
  const OperandShape heads = {kHeads * kDim};
  const OperandShape unfinished = {kHeads * (kDim + 1), true};
  const OpProblem turn = turn_of_last_channels(kHeads, kDim, 32);
  SparseMlaOp window(kDim, 0.05F, 0);
  window.is_listed = false;
  window.window = 70;
  window.sinks = wave(kHeads, 2, 3);
  check("cuda_sparse_mla", OpChain::of({problem_for(window, {heads, {kDim}}, heads), turn}));
  window.is_unfinished = true;
  check("cuda_sparse_mla", problem_for(window, {heads, {kDim}}, unfinished));
  SparseMlaOp pooled(kDim, 0.05F, 0);
  pooled.group = 4;
  pooled.continues = true;
  check("cuda_sparse_mla",
        OpChain::of({problem_for(pooled, {heads, {90, true, 40}, unfinished, {kDim}}, heads), turn}));
  pooled.group = 64;
  pooled.is_listed = false;
  check("cuda_sparse_mla", problem_for(pooled, {heads, unfinished, {kDim}}, heads));
}

TEST_P(CudaOps, Indexer) {
  IndexerOp indexer(128, 0);
  check("cuda_indexer", problem_for(indexer, {{32 * 128}, {32, true}, {128}}, {37, true}));
  check("cuda_indexer", problem_for(indexer, {{128}, {1}, {128}}, {100, true}));
  indexer.group = 4;
  check("cuda_indexer", problem_for(indexer, {{43 * 128}, {43, true}, {128}}, {23, true}));
  indexer.lists_tokens = false;
  check("cuda_indexer", problem_for(indexer, {{64 * 128}, {64}, {128}}, {9, true}));
}

// Small integers keep every score exact, and make many equal. The prompt's rows take turns at the scratch, and the
// single rows after it are replayed from one graph.
TEST_P(CudaOps, IndexerOverALongContext) {
  constexpr int kPrompt = 4300;
  constexpr int kChosen = 500;
  constexpr StepLimits kLimits = {.rows = kPrompt, .context = 4400};
  const int pages = ceil_div(kLimits.context, kPageTokens);
  const OpProblem problem = problem_for(IndexerOp(128, 0), {{128}, {1}, {128}}, {kChosen, true});
  const auto run = [&](const Platform& platform) {
    const auto backend = create_backend(platform, {.threads = 2, .limits = kLimits});
    const auto kernel = select_op(kernel_table(), platform, problem, {}, {}).load(*backend, problem);
    kernel->allocate_state(pages);
    std::vector<Matrix> inputs;
    inputs.reserve(problem.inputs.size());
    for (const OperandShape& shape : problem.inputs)
      inputs.push_back(backend->allocate(backend->activation_type(), kPrompt, shape.columns));
    const Matrix output = backend->allocate(Element::kF32, kPrompt, kChosen);
    std::vector<float> all;
    for (const Range rows : {Range{0, kPrompt}, Range{kPrompt, kPrompt + 1}, Range{kPrompt + 1, kPrompt + 2}}) {
      Step step{.tokens = std::vector<int32_t>(rows.size()), .sequences = {{0, rows.size(), rows.begin}}};
      for (int page = 0; page < ceil_div(rows.end, kPageTokens); ++page) step.pages.push_back(pages - 1 - page);
      step.output_rows = {0};
      step.sampling.resize(1);
      for (size_t input = 0; input < inputs.size(); ++input) {
        std::vector<float> values(size_t{1} * rows.size() * inputs[input].columns);
        for (size_t i = 0; i < values.size(); ++i)
          values[i] = static_cast<float>(random_bits(3 * rows.end + input, i) % 15) - 7;
        backend->upload(values, inputs[input]);
      }
      backend->start_step(step, [&] { kernel->apply({inputs, output, step.rows()}); });
      backend->finish_step();
      all.resize(size_t{1} * rows.end * kChosen);
      backend->download(output, std::span(all).subspan(size_t{1} * rows.begin * kChosen));
    }
    return all;
  };
  EXPECT_TRUE(run(platforms_.front()) == run(detect_platform("cpu")));
}

TEST_P(CudaOps, NormsOfHeads) {
  const GroupedRmsNormOp grouped(std::vector<GroupedRmsNormOp::Group>(7, {512}), wave(7 * 512, 1), 0.1F);
  check("cuda_head_norm", problem_for(grouped, {{7 * 512, true}}, {7 * 512}));
  check("cuda_head_norm",
        OpChain::of({norm_of_heads(7, 128, false), problem_for(SigmoidGateOp(), {{7 * 128}, {7 * 128}}, {7 * 128})}));
  check("cuda_head_norm", OpChain::of({norm_of_heads(63, 512, false), turn_of_last_channels(63, 512, 32)}));
  check("cuda_head_norm", OpChain::of({norm_of_heads(1, 88, true), turn_of_last_channels(1, 88, 21)}));
  for (const auto& [group, dim, overlaps] :
       {std::tuple(4, 512, true), std::tuple(2, 88, true), std::tuple(64, 128, false)}) {
    const int width = overlaps ? 2 * dim : dim;
    check("cuda_head_norm",
          OpChain::of({problem_for(GatedPoolOp(group, wave(group * width), overlaps, 1), {{2 * width}}, {dim, true}),
                       norm_of_heads(1, dim, true), turn_of_last_channels(1, dim, 32)}));
  }
}

TEST_P(CudaOps, Mamba) {
  for (const ScanShape& shape : {ScanShape{6, 64, 2, 128}, ScanShape{3, 128, 1, 128}}) {
    std::vector<SelectiveScanOp::Head> heads;
    for (const float angle : wave(shape.heads))
      heads.push_back({0.002F * std::pow(20.0F, static_cast<float>(heads.size() % 4)), 2 * angle, 1 - angle});
    const auto limits = shape.groups == 1 ? SelectiveScanOp::TimeLimits{0.3F, 1.5F} : SelectiveScanOp::TimeLimits{};
    check("cuda_mamba", OpChain::of({convolution(shape.input_columns(), shape.groups > 1),
                                     problem_for(SelectiveScanOp(shape, heads, limits),
                                                 {{shape.input_columns()}, {shape.heads}, {shape.channels()}},
                                                 {shape.channels(), true})}));
  }
}

// Its channels range from those that keep nearly all to those that always decay by the bound.
TEST_P(CudaOps, KimiDelta) {
  constexpr int kChannels = 3 * 128;
  check("cuda_kimi_delta", OpChain::of({convolution(3 * kChannels, false),
                                        problem_for(KimiDeltaRuleOp({0.5F, 1.5F, 2.5F}, wave(kChannels, -1, 5), -5),
                                                    {{3 * kChannels}, {kChannels}, {3}}, {kChannels})}));
}

TEST_P(CudaOps, HyperWrite) {
  HyperWriteOp op;
  op.post_scale = 0.7F;
  op.matrix_scale = 1.3F;
  op.biases = wave(HyperWriteOp::kLogits);
  op.rounds = 20;
  op.epsilon = 0.01F;
  check("cuda_hyper_write", problem_for(op, {{4100, true}, {HyperWriteOp::kLogits, true}}, {kStreams * 4100, true}));
}

TEST_P(CudaOps, Streams) {
  constexpr int kSize = 8 * 67;
  constexpr int kAll = kStreams * kSize;
  check("cuda_streams",
        problem_for(HyperReadOp(0.7F, wave(kStreams), 0.01F), {{kAll, true}, {kStreams, true}}, {kSize, true}));
  check("cuda_streams", problem_for(GatedReadOp(), {{kAll}, {kAll, true}}, {kSize}));
  check("cuda_streams", problem_for(GatedWriteOp(), {{kSize, true}, {kStreams, true}}, {kAll, true}));
  const GroupedRmsNormOp norm(std::vector<GroupedRmsNormOp::Group>(3, {2561}), wave(3 * 2561, 1), 0.1F);
  check("cuda_rms_norm", problem_for(norm, {{3 * 2561, true}}, {3 * 2561}));
}

NYBBLE_TEST_ON_DEVICES(CudaOps);

}  // namespace
}  // namespace nybble::test
