#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "kernels/amx_model.h"
#include "kernels/rig.h"

namespace nybble::test {
namespace {

// The rows that each sequence adds, step by step.
using Schedule = std::vector<std::vector<int>>;

AttentionLayer make_layer(const AttentionProblem& shape, bool normed, int rotated) {
  AttentionLayer layer{shape, 1 / std::sqrt(static_cast<float>(shape.head_dim)), {{}, 1.1F}};
  for (int i = 0; i < rotated / 2; ++i) layer.rope.frequencies.push_back(std::pow(1e4F, -2.0F * i / rotated));
  if (normed) {
    layer.query_norm = RmsNorm{random_values(shape.head_dim, 1), 1e-6F};
    layer.key_norm = RmsNorm{random_values(shape.head_dim, 2), 1e-6F};
  }
  if (shape.index.dim > 0) {
    layer.index_query_norm = RmsNorm{random_values(shape.index.dim, 4), 1e-6F};
    layer.index_key_norm = RmsNorm{random_values(shape.index.dim, 5), 1e-6F};
  }
  layer.kv_kind = 1;
  return layer;
}

AttentionLayer with_sinks(AttentionLayer layer) {
  layer.sinks = random_values(layer.problem.heads, 3, 3);
  return layer;
}

AttentionLayer in_chunks(AttentionLayer layer) {
  layer.problem.chunked = true;
  return layer;
}

// These scales make the largest keys saturate and many values subnormal.
AttentionLayer in_fp8(AttentionLayer layer) {
  layer.problem.fp8 = true;
  layer.kv_scales = {0.007F, layer.problem.latent ? 0.007F : 23.0F};
  return layer;
}

std::vector<AttentionLayer> also_in_fp8(std::vector<AttentionLayer> layers) {
  for (size_t i = 0, count = layers.size(); i < count; ++i) layers.push_back(in_fp8(layers[i]));
  return layers;
}

const std::vector<AttentionLayer> kLayers = also_in_fp8(
    {make_layer({9, 3, 64}, false, 64), make_layer({7, 1, 128}, true, 128), make_layer({2, 2, 80}, false, 40),
     make_layer({20, 1, 32, 45}, false, 32), make_layer({2, 1, 256}, true, 256), make_layer({4, 2, 16, 7}, true, 16),
     with_sinks(make_layer({8, 1, 64}, false, 64)), with_sinks(make_layer({4, 2, 64, 128}, false, 64)),
     in_chunks(make_layer({5, 1, 128, 200}, false, 128)), make_layer({4, 2, 512}, true, 512),
     with_sinks(make_layer({17, 1, 260, 70}, false, 64)), make_layer({3, 1, 576, 0, true}, false, 64),
     make_layer({18, 1, 88, 0, true}, false, 24), make_layer({16, 1, 128, 0, false, {128, 128, 2, 1}}, true, 64),
     make_layer({6, 2, 128, 0, false, {32, 128, 3, 0}}, false, 32),
     make_layer({6, 2, 32, 0, false, {40, 24, 5, 2}}, true, 16),
     make_layer({2, 2, 64, 0, false, {32, 5, 40, 0}}, false, 32)});

// Plays a schedule over scattered pages that were first filled with NaN. Returns each sequence's output rows.
class Player {
 public:
  Player(const Platform& platform, const Arithmetic& arithmetic, std::string_view kernel, const AttentionLayer& layer,
         int threads = 2, bool bf16_queries = false, int drafts = 0)
      : rig_(platform, arithmetic, threads, bf16_queries, drafts),
        shape_(layer.problem),
        attention_(rig_.load(kernel, layer)),
        qkv_(rig_->allocate(rig_->activation_type(), kLimits.rows, shape_.input_columns())),
        output_(rig_->allocate(rig_->activation_type(), kLimits.rows, shape_.heads * shape_.head_dim)) {
    attention_->allocate_cache(kPages);
  }

  std::vector<std::vector<float>> play(const Schedule& schedule) {
    std::vector<int> lengths(schedule[0].size());
    std::vector<std::vector<float>> results(lengths.size());
    for (const std::vector<int>& rows : schedule) {
      Step step;
      std::vector<float> qkv;
      for (int sequence = 0; sequence < std::ssize(rows); ++sequence) {
        for (int i = 0; i < rows[sequence]; ++i) {
          const std::vector<float> row = random_values(qkv_.columns, sequence * 10000 + lengths[sequence] + i);
          qkv.insert(qkv.end(), row.begin(), row.end());
        }
        if (rows[sequence] > 0) add_span(step, sequence, lengths[sequence], rows[sequence]);
        poison_last_page(sequence, lengths[sequence], rows[sequence]);
        lengths[sequence] += rows[sequence];
      }
      const std::vector<float> output = run(step, qkv);
      auto next = output.begin();
      for (size_t sequence = 0; sequence < rows.size(); next += rows[sequence++] * output_.columns) {
        results[sequence].insert(results[sequence].end(), next, next + rows[sequence] * output_.columns);
      }
    }
    return results;
  }

  // The outputs of a new sequence whose tokens come in one step.
  std::vector<float> play_rows(const std::vector<float>& qkv) {
    Step step;
    add_span(step, 0, 0, std::ssize(qkv) / qkv_.columns);
    return run(step, qkv);
  }

  // The same, but the last row is a second sequence's, which takes the first one's full pages as its prefix. The first
  // `earlier` rows come in a step before.
  std::vector<float> play_forked(const std::vector<float>& qkv, int earlier) {
    const int prefix = std::ssize(qkv) / qkv_.columns - 1;
    for (int end = 1; end <= prefix; end += kPageTokens) poison_last_page(0, 0, end);
    const auto later = qkv.begin() + std::ptrdiff_t{earlier} * qkv_.columns;
    std::vector<float> outputs = earlier > 0 ? play_rows({qkv.begin(), later}) : std::vector<float>{};
    Step step;
    add_span(step, 0, earlier, prefix - earlier);
    add_span(step, 0, prefix, 1);
    std::ranges::copy(run(step, {later, qkv.end()}), std::back_inserter(outputs));
    return outputs;
  }

 private:
  static constexpr int kPages = 191;  // a prime, so that any stride visits each page once

  static int page_of(int sequence, int index) { return (index * 3 + sequence) * 29 % kPages; }

  void add_span(Step& step, int sequence, int position, int rows) const {
    const SequenceSpan span{step.rows(), rows, position, static_cast<int>(step.pages.size())};
    step.sequences.push_back(span);
    step.tokens.resize(step.rows() + rows);
    step.pages.resize(span.page_table(1), -1);
    for (int index = 0; index * kPageTokens < span.context(); ++index) {
      const bool unseen = (index + 1) * kPageTokens <= shape_.first_visible(position);
      step.pages.push_back(unseen ? -1 : page_of(sequence, index));
    }
  }

  void poison_last_page(int sequence, int position, int rows) {
    const int index = (position + rows - 1) / kPageTokens;
    if (rows == 0 || index * kPageTokens < position) return;
    const Step step{
        Pass::kMain, std::vector<int32_t>(kPageTokens), {{.rows = kPageTokens}}, {-1, page_of(sequence, index)}};
    run(step, std::vector<float>(kPageTokens * qkv_.columns, std::nanf("")));
  }

  std::vector<float> run(const Step& step, const std::vector<float>& qkv) {
    rig_->upload(qkv, qkv_);
    rig_->upload(std::vector<float>(step.rows() * output_.columns, std::nanf("")), output_);
    rig_.run(step, [&] { attention_->apply(qkv_, output_); });
    return rig_.read(output_, step.rows());
  }

  Rig rig_;
  AttentionProblem shape_;
  std::unique_ptr<Attention> attention_;
  Matrix qkv_;
  Matrix output_;
};

class AttentionKernels : public DeviceTest {
 protected:
  void for_each_kernel(const AttentionLayer& layer, const Arithmetic& arithmetic,
                       FunctionRef<void(const Platform&, const std::string&)> check) {
    for (const Platform& platform : platforms_) {
      const std::vector<std::string> kernels = accepting(kernel_table().attention, platform, layer.problem, arithmetic);
      EXPECT_TRUE(!kernels.empty() && kernels.front() != kEmulation);
      for (const std::string& kernel : kernels) {
        SCOPED_TRACE(fmt::format("{} {}: head size {}, {} KV", kernel, platform.simd, layer.problem.head_dim,
                                 to_string(layer.problem.kv_type(arithmetic))));
        check(platform, kernel);
      }
    }
  }
};

const Schedule kRaggedSteps = {{1, 0, 0},  {1, 31, 600}, {1, 1, 1}, {1, 1, 1},
                               {70, 1, 3}, {1, 0, 1},    {0, 0, 1}, {2, 33, 1}};

// In bf16 the queries and the weights of the values may be rounded, as well as the cache. The last bit of a key can tip
// its rounding, which in FP8 is a long step.
void expect_close(const AttentionLayer& layer, const std::vector<std::vector<float>>& actual,
                  const std::vector<std::vector<float>>& expected, bool float32 = false) {
  for (size_t sequence = 0; sequence < expected.size(); ++sequence) {
    EXPECT_LT(worst_row_error(actual[sequence], expected[sequence], layer.problem.output_columns()),
              layer.problem.fp8 ? 0.02 : (float32 ? 2e-5 : 0.012))
        << "heads of " << layer.problem.head_dim;
  }
}

TEST_P(AttentionKernels, MatchTheEmulationOnRaggedSteps) {
  for (const AttentionLayer& layer : kLayers) {
    for (const bool float32 : {false, true}) {
      if (float32 && GetParam() == "cuda") continue;
      const Arithmetic arithmetic{.float32 = float32};
      // Which blocks are kept can hang on how index queries are rounded.
      const bool bf16_queries = GetParam() == "cuda" && layer.problem.index.dim > 0;
      const auto expected =
          Player(detect_platform("cpu"), arithmetic, kEmulation, layer, 2, bf16_queries).play(kRaggedSteps);
      for_each_kernel(layer, arithmetic, [&](const Platform& platform, const std::string& kernel) {
        expect_close(layer, Player(platform, arithmetic, kernel, layer).play(kRaggedSteps), expected, float32);
      });
    }
  }
}

// A device without a unit compiles slowly, so it gets two small layers through the plain instance. The last steps of
// the second split their keys.
TEST_P(AttentionKernels, MatchTheEmulationOnMatrixUnits) {
  if (GetParam() != "opencl") GTEST_SKIP() << "the other tests cover the matrix units of other back ends";
  Platform platform = detect_platform("opencl");
  std::vector<std::pair<AttentionLayer, Schedule>> cases = {
      {with_sinks(make_layer({6, 2, 40, 45}, true, 16)), {{1, 31, 90}, {1, 1, 1}, {47, 0, 3}}},
      {in_fp8(make_layer({1, 1, 32}, false, 32)), {{300, 0}, {2, 0}, {1, 1}}}};
  if (platform.extensions.matrix_unit == MatrixUnit::kNone) {
    platform.extensions.matrix_unit = MatrixUnit::kPlain;
  } else {
    for (const AttentionLayer& layer : kLayers) cases.emplace_back(layer, kRaggedSteps);
  }
  for (const auto& [layer, schedule] : cases) {
    if (accepting(kernel_table().attention, platform, layer.problem, {}).front() != "opencl_matrix_paged") {
      EXPECT_TRUE(layer.problem.head_dim > 128 || platform.extensions.matrix_unit == MatrixUnit::kXmx ||
                  layer.problem.index.dim > 0);
      continue;
    }
    const auto expected = Player(detect_platform("cpu"), {}, kEmulation, layer).play(schedule);
    expect_close(layer, Player(platform, {}, "opencl_matrix_paged", layer).play(schedule), expected);
  }
}

// The other tests cover a CPU that has it. Three threads share out the segments of the last steps.
TEST_P(AttentionKernels, MatchTheEmulationOnAModelOfAmx) {
  if (GetParam() != "cpu" || !can_model_amx()) GTEST_SKIP() << "needs avx512_bf16";
  for (const AttentionLayer& layer :
       {with_sinks(make_layer({5, 1, 64, 45}, true, 64)), make_layer({2, 2, 96}, false, 32)}) {
    const auto whole = Player(named_platform("amx"), {}, "cpu_paged", layer, 1).play({{270}});
    expect_close(layer, whole, Player(detect_platform("cpu"), {}, kEmulation, layer).play({{270}}));
    EXPECT_TRUE(
        Player(named_platform("amx"), {}, "cpu_paged", layer, 3).play({{1, 3}, {30, 0}, {236, 1}, {1, 1}, {2, 0}})[0] ==
        whole[0]);
  }
}

// Steps of single tokens, for which CUDA does RoPE in attention. The longest context has more splits than one batch of
// their merge, and groups of 15 and 17 heads take a second round and a second tile.
TEST_P(AttentionKernels, MatchTheEmulationOnLoneTokens) {
  if (GetParam() != "cuda") GTEST_SKIP() << "other devices have no kernel for these steps alone";
  const Schedule schedule = {{1, 0, 0}, {0, 30, 650}, {0, 0, 640}, {1, 1, 1}, {1, 1, 1},
                             {0, 1, 1}, {0, 0, 1},    {0, 0, 400}, {1, 1, 1}, {2, 2, 2}};
  for (const AttentionLayer& layer :
       {make_layer({15, 1, 128}, true, 64), with_sinks(make_layer({34, 2, 64, 200}, false, 64)),
        make_layer({6, 2, 256}, true, 64)}) {
    const auto expected = Player(detect_platform("cpu"), {}, kEmulation, layer).play(schedule);
    for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
      const auto actual = Player(platform, {}, kernel, layer).play(schedule);
      for (size_t sequence = 0; sequence < expected.size(); ++sequence)
        EXPECT_LT(worst_row_error(actual[sequence], expected[sequence], layer.problem.output_columns()), 0.012);
    });
  }
}

// Spans that cross pages, and once so many rows that a latent cache takes its other kernel.
TEST_P(AttentionKernels, MatchTheEmulationOnDrafts) {
  const Schedule schedule = {{3, 29, 190}, {1, 5, 5}, {20, 13, 7}, {40, 2, 1}};
  for (const AttentionLayer& layer : kLayers) {
    const bool bf16_queries = GetParam() == "cuda" && layer.problem.index.dim > 0;
    const auto expected = Player(detect_platform("cpu"), {}, kEmulation, layer, 2, bf16_queries).play(schedule);
    for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
      expect_close(layer, Player(platform, {}, kernel, layer, 2, false, 19).play(schedule), expected);
    });
  }
}

TEST_P(AttentionKernels, GiveTheSameBitsForAnyChunkingAndThreads) {
  const Arithmetic arithmetic{.batch_invariant = true};
  const Schedule chunked = {{1, 5}, {1, 0}, {29, 1}, {1, 1}, {1, 40}, {500, 0}, {1, 1}, {2, 0}, {1, 0}, {63, 9}};
  for (const AttentionLayer& layer : kLayers) {
    for_each_kernel(layer, arithmetic, [&](const Platform& platform, const std::string& kernel) {
      EXPECT_TRUE(Player(platform, arithmetic, kernel, layer, 1).play({{600}})[0] ==
                  Player(platform, arithmetic, kernel, layer, 3).play(chunked)[0]);
    });
  }
}

TEST_P(AttentionKernels, SeeAPrefixThatTheSameStepWrites) {
  for (const AttentionLayer& layer : kLayers) {
    const std::vector<float> qkv = random_values((3 * kPageTokens + 1) * layer.problem.input_columns(), 2);
    for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
      const std::vector<float> expected = Player(platform, {}, kernel, layer).play_rows(qkv);
      for (const int earlier : {0, 3 * kPageTokens - 1}) {
        EXPECT_LT(worst_row_error(Player(platform, {}, kernel, layer).play_forked(qkv, earlier), expected,
                                  layer.problem.output_columns()),
                  0.012)
            << earlier;
      }
    });
  }
}

// A token that sees only itself gets its value back.
TEST_P(AttentionKernels, KeepEveryFp8CodeAndSaturate) {
  constexpr int kChannels = 256;
  AttentionLayer layer = in_fp8(make_layer({1, 1, kChannels}, false, 0));
  layer.kv_scales.value = 4;
  std::vector<float> expected(kChannels);
  for (int code = 0; code < kChannels; ++code) expected[code] = 4 * decode(Element::kE4M3, code);
  std::vector<float> qkv(2 * kChannels);
  qkv.insert(qkv.end(), expected.begin(), expected.end());
  for (const auto& [channel, value] : {std::pair(0x7E, 1e9F), std::pair(0xFE, -INFINITY)})
    qkv[2 * kChannels + channel] = value;
  for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
    const std::vector<float> actual = Player(platform, {}, kernel, layer).play_rows(qkv);
    for (int code = 0; code < kChannels; ++code) {
      EXPECT_TRUE(std::isnan(expected[code]) ? std::isnan(actual[code]) : actual[code] == expected[code])
          << "code " << code << " gives " << actual[code];
    }
  });
}

TEST_P(AttentionKernels, PassOnAnFp8KeyThatIsNan) {
  const AttentionLayer layer = in_fp8(make_layer({1, 1, 64}, false, 0));
  std::vector<float> qkv = random_values(2 * layer.problem.input_columns(), 1);
  qkv[64 + 5] = std::nanf("");
  for_each_kernel(layer, {}, [&](const Platform& platform, const std::string& kernel) {
    EXPECT_TRUE(std::isnan(Player(platform, {}, kernel, layer).play_rows(qkv).back()));
  });
}

NYBBLE_TEST_ON_DEVICES(AttentionKernels);

}  // namespace
}  // namespace nybble::test
