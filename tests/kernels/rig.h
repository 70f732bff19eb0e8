#pragma once

// One test body serves every back end: each is run beside the emulation on the same inputs.

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "backends/registry/registry.h"
#include "ops/row_error.h"
#include "support/on_devices.h"

namespace nybble::test {

// A back end, with ways to move whole matrices in and out. If it is asked for AMX, a CPU without gets the model.
class Rig {
 public:
  Rig(const Platform& platform, const Arithmetic& arithmetic, int threads = 2, bool bf16_queries = false,
      int drafts = 0);
  explicit Rig(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  Backend* operator->() const { return backend_.get(); }

  // Through the row of the kernel table that has this name.
  std::unique_ptr<Linear> load(std::string_view kernel, const GroupedLinear& grouped) const;
  std::unique_ptr<Linear> load(std::string_view kernel, const LinearLayer& layer) const {
    return load(kernel, GroupedLinear::of(layer));
  }
  std::unique_ptr<Attention> load(std::string_view kernel, const AttentionLayer& layer) const;

  // Both fill the padding of each row with NaN.
  Matrix matrix(Element type, int columns, const std::vector<float>& values) const;
  Matrix poisoned(Element type, int rows, int columns) const;
  std::vector<float> read(const Matrix& matrix, int rows) const;

  std::vector<int32_t> run(const Step& step, FunctionRef<void()> ops) const;

 private:
  std::unique_ptr<Backend> backend_;
};

inline constexpr StepLimits kLimits = {
    .rows = 700, .sequences = 64, .outputs = 700, .context = 4096, .kv_kinds = 2, .vocabulary = 50257};

// Runs once for each back end, and says so where it must skip.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  // The device, once for each instruction set that it can run.
  std::vector<Platform> platforms_;
};

// Normal values that bf16 holds exactly, so that every device starts from the same numbers.
std::vector<float> random_values(size_t count, uint64_t seed, float deviation = 1);

// The kernels that accept a problem. The host's emulation is left out, being the oracle.
template <typename Problem>
std::vector<std::string> accepting(const std::vector<Kernel<Problem>>& kernels, const Platform& platform,
                                   const Problem& problem, const Arithmetic& arithmetic) {
  std::vector<std::string> names;
  for (const Kernel<Problem>& kernel : kernels) {
    const bool oracle = kernel.name == kEmulation && platform.device == Device::kCpu;
    if (!oracle && !kernel.supports(platform, problem, arithmetic)) names.emplace_back(kernel.name);
  }
  return names;
}

}  // namespace nybble::test
