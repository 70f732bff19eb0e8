// What OpenCL's kernels do on devices other than the one at hand.

#include "kernels/linear_case.h"
#include "support/expect_error.h"

namespace nybble::test {
namespace {

using enum Element;

constexpr const char* kKernel = "opencl_fused";

class OtherDevices : public DeviceTest {
 protected:
  // A step of the rig's limits just fits.
  Platform with_small_buffers() const {
    Platform platform = platforms_.front();
    platform.largest_buffer = 26 << 20;
    return platform;
  }
};

TEST_P(OtherDevices, SplitALayerOverBuffers) {
  constexpr int kInputs = 1024;
  const LinearLayer layer = random_layer({{kF32}}, {7001}, kInputs, Epilogue::kStore, false);
  const Step step{.tokens = {7000, 3, 7001, 6500}, .sequences = {{.rows = 4}}, .pages = {0, 0}};
  for (const char* kernel : {kKernel, "emulation"}) {
    const auto results = [&](const Platform& platform) {
      const Rig rig(platform, {});
      const auto linear = rig.load(kernel, layer);
      const Matrix rows = rig.poisoned(kF32, step.rows(), kInputs);
      rig.run(step, [&] { linear->look_up(rows, 0); });
      std::vector<std::vector<float>> all = {rig.read(rows, step.rows())};
      for (const int count : {1, 3, 35}) all.push_back(apply(rig, *linear, layer, random_values(count * kInputs, 1)));
      return all;
    };
    EXPECT_TRUE(results(with_small_buffers()) == results(platforms_.front())) << kernel;
  }
}

TEST_P(OtherDevices, SplitExpertsOverBuffers) {
  constexpr int kExperts = 5;
  constexpr int kInputs = 1024;
  constexpr int kOutputs = 2400;
  GroupedLinear grouped{.routing = {{{kExperts, 2}}}, .reads_tokens = true};
  for (int expert = 0; expert < kExperts; ++expert)
    grouped.members.push_back(random_layer({{kF32}}, {kOutputs}, kInputs, Epilogue::kStore, false, expert));
  const auto results = [&](const Platform& platform) {
    const Rig rig(platform, {});
    const auto router = rig->load_router(grouped.routing.value());
    const auto linear = rig.load("opencl_fused_moe", grouped);
    std::vector<std::vector<float>> all;
    for (const int tokens : {2, 9, 40}) {
      const Matrix output = rig.poisoned(kF32, 2 * tokens, kOutputs);
      router->route(rig.matrix(kF32, kExperts, random_values(tokens * kExperts, 1)), tokens);
      linear->apply(rig.matrix(kF32, kInputs, random_values(tokens * kInputs, 2)), output, tokens);
      all.push_back(rig.read(output, 2 * tokens));
    }
    return all;
  };
  EXPECT_TRUE(results(with_small_buffers()) == results(platforms_.front()));
}

TEST_P(OtherDevices, NameTheLimitThatActivationsPass) {
  const Rig rig(with_small_buffers(), {});
  EXPECT_ERROR(rig->allocate(kF32, 7000, 1024), "allows 27.3 MB; lower --max-num-batched-tokens");
}

// A device that lacks the instruction multiplies the bytes one by one.
TEST_P(OtherDevices, MultiplyIntegersAsTheEmulationDoes) {
  Platform platform = platforms_.front();
  platform.extensions.integer_dots = true;
  const Rig oracle(detect_platform("cpu"), {});
  const Rig rig(platform, {});
  for (const WeightFormat& format : {WeightFormat{kInt8, kF32}, WeightFormat{kInt4, kF16, 128, true}}) {
    for (const ActivationRounding& rounding :
         {activation_rounding_named("int8"), ActivationRounding{kInt8, ScaleRule::kStatic, 0, 0.02F},
          ActivationRounding{kInt4, ScaleRule::kAbsMax, 64}}) {
      const LinearLayer layer = random_layer({format, rounding}, {45, 45}, 1100, Epilogue::kGated, false);
      EXPECT_THAT(select_linear(kernel_table(), platform, layer.problem, {}, {}).description,
                  testing::HasSubstr("integer"));
      const auto linear = rig.load(kKernel, layer);
      for (const int rows : {1, 7}) {
        const std::vector<float> input = random_values(rows * 1100, 3);
        EXPECT_LT(worst_row_error(apply(rig, *linear, layer, input),
                                  apply(oracle, *oracle.load(kEmulation, layer), layer, input), 45),
                  tolerance(platform, layer))
            << describe(layer);
      }
    }
  }
}

NYBBLE_TEST_ON(OtherDevices, "opencl");

}  // namespace
}  // namespace nybble::test
