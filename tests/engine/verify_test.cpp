#include "tools/verify/verify.h"

#include <gmock/gmock.h>

#include "backends/registry/registry.h"
#include "kernels/rig.h"

namespace nybble::test {
namespace {

constexpr const char* kRotated = "tests/checkpoints/qwen3-quark-mxfp4-hadamard32";
constexpr const char* kAwq = "tests/checkpoints/qwen2-awq-gemm";

constexpr const char* kExperts = "tests/checkpoints/gpt-oss-quark-router";

// Loads one layer, or the last of its experts, wrongly.
class Saboteur : public KernelLoader {
 public:
  std::string module;
  std::function<void(LinearLayer&)> spoil_linear;
  std::function<void(AttentionLayer&)> spoil_attention;

  std::unique_ptr<Linear> linear(Backend& backend, const LinearSlot& slot) const override {
    GroupedLinear grouped = slot.grouped;
    if (slot.modules.front() == module) spoil_linear(grouped.members.back());
    return slot.selection.load(backend, grouped);
  }
  std::unique_ptr<Attention> attention(Backend& backend, const AttentionSlot& slot) const override {
    AttentionLayer layer = slot.layer;
    if (slot.module == module) spoil_attention(layer);
    return slot.selection.load(backend, layer);
  }
};

// One scale of one row in 64 is twice what it should be.
class MisreadScales : public WeightSource {
 public:
  explicit MisreadScales(std::shared_ptr<const WeightSource> right)
      : WeightSource(right->format(), right->rows(), right->columns()), right_(std::move(right)) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    right_->read(rows, columns, panel);
    for (int row = 0; row < panel.rows; ++row) {
      if ((rows.begin + row) % 64 == 5) panel.scales[panel.group_index(row, 0)] *= 2;
    }
  }

 private:
  std::shared_ptr<const WeightSource> right_;
};

// Works, but for single rows after its first 80, which it skips: a fault that only a long decode meets.
class Tiring : public Linear {
 public:
  explicit Tiring(std::unique_ptr<Linear> kernel) : kernel_(std::move(kernel)) {}

  void apply(const Matrix& input, const Matrix& output, int rows) override {
    if (rows > 1 || ++calls_ < 80) kernel_->apply(input, output, rows);
  }
  void look_up(const Matrix& output, int first_token) override { kernel_->look_up(output, first_token); }

 private:
  std::unique_ptr<Linear> kernel_;
  int calls_ = 0;
};

class Verify : public DeviceTest {
 protected:
  Verification verify(const char* folder, const KernelLoader& loader) const {
    return verify_model(folder, platforms_.front(), {.threads = 2}, {.tokens = 200}, loader);
  }

  void expect_caught(const char* folder, const Saboteur& saboteur) const {
    const Verification result = verify(folder, saboteur);
    EXPECT_FALSE(result.passed());
    EXPECT_THAT(result.layers.at(0).name, testing::StartsWith(saboteur.module));
    EXPECT_TRUE(result.layers.at(1).passed());
  }
};

TEST_P(Verify, PassesRightKernels) {
  for (const char* folder : {kRotated, kAwq}) {
    const Verification result = verify(folder, {});
    EXPECT_TRUE(result.passed()) << result.layers.front().name << " " << result.layers.front().error;
    // On a CPU, the op that gathers the sampled rows is its own reference.
    EXPECT_EQ(result.layers.size(), 2 * 5 + (GetParam() == "cpu" ? 1 : 2));
    EXPECT_EQ(result.decode.value().tokens, 200 - 64);
  }
}

TEST_P(Verify, NamesTheLayerWithAPlantedFault) {
  Saboteur saboteur;
  saboteur.module = "model.layers.1.mlp.down_proj";
  saboteur.spoil_linear = [](LinearLayer& layer) {
    layer.parts[0].weights = std::make_shared<MisreadScales>(layer.parts[0].weights);
  };
  expect_caught(kAwq, saboteur);
  saboteur.spoil_linear = [](LinearLayer& layer) { layer.problem.scheme.transform.rotation.reset(); };
  expect_caught(kRotated, saboteur);

  saboteur.module = "model.layers.0.self_attn.q_proj";
  saboteur.spoil_linear = [](LinearLayer& layer) { layer.problem.scheme.activations->rule = ScaleRule::kFloor; };
  expect_caught(kRotated, saboteur);

  saboteur.module = "model.layers.1.self_attn";
  saboteur.spoil_attention = [](AttentionLayer& layer) { layer.problem.window = 200; };
  expect_caught(kAwq, saboteur);
  saboteur.spoil_attention = [](AttentionLayer& layer) { layer.sinks.clear(); };
  expect_caught(kExperts, saboteur);

  saboteur.module = "model.layers.1.mlp.experts.0.down_proj";
  saboteur.spoil_linear = [](LinearLayer& layer) { layer.parts[0].bias.clear(); };
  expect_caught(kExperts, saboteur);
}

TEST_P(Verify, NamesTheLayerThatMakesTheLogitsNonFinite) {
  Saboteur saboteur;
  saboteur.module = "model.layers.1.mlp.down_proj";
  saboteur.spoil_linear = [](LinearLayer& layer) { layer.parts[0].bias.assign(layer.problem.outputs, NAN); };
  const Verification result = verify(kAwq, saboteur);
  EXPECT_THAT(result.failure, testing::HasSubstr("not finite"));
  EXPECT_EQ(result.layers.front().name, saboteur.module);
}

NYBBLE_TEST_ON_DEVICES(Verify);

TEST(VerifyDecode, CatchesWhatNoSingleLayerShows) {
  class Loader : public KernelLoader {
    std::unique_ptr<Linear> linear(Backend& backend, const LinearSlot& slot) const override {
      auto kernel = KernelLoader::linear(backend, slot);
      return slot.modules.front() == "model.layers.0.mlp.down_proj" ? std::make_unique<Tiring>(std::move(kernel))
                                                                    : std::move(kernel);
    }
  };
  const Verification result = verify_model(kAwq, detect_platform("cpu"), {}, {.tokens = 200}, Loader());
  EXPECT_TRUE(result.layers.front().passed());
  EXPECT_GT(result.decode.value().worst_quarter_kl, 0.01);
  EXPECT_FALSE(result.passed());
}

}  // namespace
}  // namespace nybble::test
