#include "kernels/rig.h"

#include <cmath>
#include <map>
#include <random>

#include "backends/cpu/backend.h"
#include "base/error.h"
#include "kernels/amx_model.h"

namespace nybble::test {
namespace {

template <typename Wanted, typename Problem>
Wanted loader_of(const std::vector<Kernel<Problem>>& rows, std::string_view name) {
  const auto row = std::ranges::find(rows, name, &Kernel<Problem>::name);
  if (row == rows.end()) fail("the kernel table has no row {}", name);
  return std::get<Wanted>(row->load);
}

}  // namespace

Rig::Rig(const Platform& platform, const Arithmetic& arithmetic, int threads, bool bf16_queries, int drafts) {
  StepLimits limits = kLimits;
  limits.drafts = drafts;
  const BackendOptions options = {threads, arithmetic, limits, false, bf16_queries};
  if (platform.simd == "amx" && cpu::runnable_simd().front() != "amx") {
    start_amx_model();
    backend_ = cpu::create_backend_with(*cpu::find_simd("amx"), options);
  } else {
    backend_ = create_backend(platform, options);
  }
}

Matrix Rig::poisoned(Element type, int rows, int columns) const {
  const Matrix matrix = backend_->allocate(type, rows, columns);
  Matrix padded = matrix;
  padded.columns = padded.stride;
  backend_->upload(std::vector<float>(static_cast<size_t>(rows) * padded.columns, std::nanf("")), padded);
  return matrix;
}

std::unique_ptr<Linear> Rig::load(std::string_view kernel, const GroupedLinear& grouped) const {
  return loader_of<LinearLoader>(grouped.routing ? kernel_table().experts : kernel_table().linear, kernel)(*backend_,
                                                                                                           grouped);
}

std::unique_ptr<Attention> Rig::load(std::string_view kernel, const AttentionLayer& layer) const {
  return loader_of<AttentionLoader>(kernel_table().attention, kernel)(*backend_, layer);
}

Matrix Rig::matrix(Element type, int columns, const std::vector<float>& values) const {
  const Matrix matrix = poisoned(type, static_cast<int>(values.size()) / columns, columns);
  backend_->upload(values, matrix);
  return matrix;
}

std::vector<float> Rig::read(const Matrix& matrix, int rows) const {
  std::vector<float> values(static_cast<size_t>(rows) * matrix.columns);
  backend_->download(matrix, values);
  return values;
}

std::vector<int32_t> Rig::run(const Step& step, FunctionRef<void()> ops) const {
  backend_->start_step(step, ops);
  const std::span<const int32_t> tokens = backend_->finish_step();
  return {tokens.begin(), tokens.end()};
}

void DeviceTest::SetUp() {
  try {
    platforms_ = {detect_platform(GetParam())};
  } catch (const Error& error) {
    GTEST_SKIP() << "GPU test skipped: " << error.what();
  }
  // The tests hold OpenCL to fp32, but for those of its matrix units.
  platforms_.front().extensions.matrix_unit = MatrixUnit::kNone;
  const Platform detected = platforms_.front();
  if (detected.device != Device::kCpu) return;
  for (const std::string& simd : cpu::runnable_simd()) {
    if (simd != detected.simd) platforms_.emplace_back(detected).simd = simd;
  }
}

// The sweeps ask for the same values again for every kernel and tile, and drawing them would take half of their time.
std::vector<float> random_values(size_t count, uint64_t seed, float deviation) {
  struct Drawn {
    std::mt19937_64 generator;
    std::normal_distribution<float> normal;
    std::vector<float> values;
  };
  thread_local std::map<std::pair<uint64_t, float>, Drawn> all;
  auto found = all.find({seed, deviation});
  if (found == all.end())
    found = all.insert({{seed, deviation}, {std::mt19937_64(seed), decltype(Drawn::normal)(0, deviation)}}).first;
  auto& [generator, normal, values] = found->second;
  while (values.size() < count) values.push_back(round_to_bf16(normal(generator)));
  return {values.begin(), values.begin() + static_cast<ptrdiff_t>(count)};
}

}  // namespace nybble::test
