// The CPU back end, which is the host's emulation with tuned kernels and a faster sampler, and the detection of its
// platform.

#include "backends/cpu/backend.h"

#include "backends/cpu/kernels.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/strings.h"

namespace nybble::cpu {
namespace {

class CpuBackend : public reference::HostBackend {
 public:
  CpuBackend(const Simd& simd, const BackendOptions& options)
      : HostBackend(options),
        workspace_(pool().size(), options.limits),
        context_{simd, *this, workspace_, work_},
        draw_scratch_(pool().size()) {
    for (std::vector<float>& scratch : draw_scratch_) scratch.reserve(options.limits.vocabulary);
  }

  const Context& context() const { return context_; }
  Work work() const override { return work_; }

 private:
  int32_t draw(std::span<const float> logits, const SamplingRow& row, int worker) override {
    return draw_token(context_.simd, logits, row, draw_scratch_[worker]);
  }

  Workspace workspace_;
  Work work_;
  Context context_;
  std::vector<std::vector<float>> draw_scratch_;
};

const Simd& require_simd(std::string_view setting, std::string_view name) {
  for (const Simd* simd : supported_simd()) {
    if (simd->name == ascii_lower(name)) return *simd;
  }
  const std::vector<std::string> names = runnable_simd();
  fail("{} {} is {}; on this CPU, this build runs {}", setting, escape_controls(name),
       find_simd(ascii_lower(name)) == nullptr ? "unknown" : "not supported", names.empty() ? "none" : join(names));
}

}  // namespace

const Context& context_of(Backend& backend) { return dynamic_cast<CpuBackend&>(backend).context(); }

std::vector<std::string> runnable_simd() {
  std::vector<std::string> names;
  for (const Simd* simd : supported_simd()) names.emplace_back(simd->name);
  return names;
}

Platform detect_platform() {
  Platform platform{.name = "this CPU", .device = Device::kCpu, .memory_bytes = usable_memory()};
  if (const auto name = environment_variable("NYBBLE_CPU_SIMD")) {
    platform.simd = require_simd("NYBBLE_CPU_SIMD", *name).name;
  } else if (const std::vector<std::string> names = runnable_simd(); !names.empty()) {
    platform.simd = names.front();
  }
  return platform;
}

Work measure_ceilings(const Platform& platform, int threads, size_t bytes) {
  ThreadPool pool(threads);
  return measure_ceilings(require_simd("the instruction set", platform.simd), pool, bytes);
}

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options) {
  if (platform.simd.empty()) return std::make_unique<reference::HostBackend>(options);
  return create_backend_with(require_simd("the instruction set", platform.simd), options);
}

std::unique_ptr<Backend> create_backend_with(const Simd& simd, const BackendOptions& options) {
  return std::make_unique<CpuBackend>(simd, options);
}

}  // namespace nybble::cpu
