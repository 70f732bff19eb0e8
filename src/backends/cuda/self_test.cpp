#include "backends/cuda/self_test.h"

#include <cmath>

#include "backends/cuda/backend.h"
#include "base/log.h"
#include "formats/random_weights.h"
#include "ops/row_error.h"

namespace nybble::cuda {
namespace {

// Enough rows for the tiled GEMM, and inputs for several scales of every kind.
constexpr int kRows = 130;
constexpr int kOutputs = 32;
constexpr int kInputs = 2 * kByteStepInputs;

std::vector<Scheme> schemes_of(NarrowMma mma) {
  using enum Element;
  if (mma == NarrowMma::kFp8) return {{{kE4M3, kF32, 128}, ActivationRounding{kE4M3, ScaleRule::kAbsMax, 128}}};
  return {{mx_format(kE4M3), ActivationRounding{kE4M3}},
          {mx_format(kE2M1), ActivationRounding{kE2M1}},
          {kNvfp4, ActivationRounding{kE2M1, ScaleRule::kTwoLevel, kNvBlock}}};
}

// Every block has a size of its own, so a scale in the wrong place shows as a code in the wrong place does.
std::vector<float> known_inputs() {
  std::vector<float> inputs(size_t{kRows} * kInputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = std::ldexp(static_cast<float>(random_bits(0, i) % 13) - 6,
                           static_cast<int>(random_bits(1, i / kNvBlock) % 3 + random_bits(2, i / kInputs) % 3));
  }
  return inputs;
}

// Between the kernel and the emulation.
double disagreement(Backend& backend, const Scheme& scheme, LinearLoader load) {
  const GroupedLinear layer = GroupedLinear::of(
      {{scheme, kOutputs, kInputs}, {{std::make_shared<RandomWeights>(scheme.weights, kOutputs, kInputs, 0), {}}}});
  const Matrix input = backend.allocate(backend.activation_type(), kRows, kInputs);
  backend.upload(known_inputs(), input);
  const auto multiply = [&](Linear& linear) {
    const Matrix output = backend.allocate(Element::kF32, kRows, kOutputs);
    std::vector<float> sums(size_t{kRows} * kOutputs);
    linear.apply(input, output, kRows);
    backend.download(output, sums);
    return sums;
  };
  const std::vector<float> actual = multiply(*load(backend, layer));
  return worst_row_error(actual, multiply(*backend.load_emulated(layer)), kOutputs);
}

}  // namespace

SelfTest test_narrow_mma(const Platform& platform, NarrowMma mma, LinearLoader load) {
  try {
    const std::unique_ptr<Backend> backend = create_backend(platform, {.limits = {.rows = kRows}});
    for (const Scheme& scheme : schemes_of(mma)) {
      const double error = disagreement(*backend, scheme, load);
      if (error <= kBf16LinearTolerance) continue;
      warning("{} is not used, since its self-test of {} is off by {:.2g}", to_string(mma), to_string(scheme), error);
      return SelfTest::kDisagreed;
    }
  } catch (const std::runtime_error& error) {
    warning("{} is not used: {}", to_string(mma), error.what());
    return SelfTest::kDidNotRun;
  }
  return SelfTest::kPassed;
}

}  // namespace nybble::cuda
