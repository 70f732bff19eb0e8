#include "backends/registry/registry.h"

#include <algorithm>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/opencl/backend.h"
#include "backends/reference/kernels.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace nybble {

const KernelTable& kernel_table() {
  static const KernelTable kTable = [] {
    KernelTable table;
    for (const KernelTable& rows : {cuda::kernels(), opencl::kernels(), cpu::kernels(), reference::kernels()}) {
      table.linear.insert(table.linear.end(), rows.linear.begin(), rows.linear.end());
      table.experts.insert(table.experts.end(), rows.experts.begin(), rows.experts.end());
      table.attention.insert(table.attention.end(), rows.attention.begin(), rows.attention.end());
      table.ops.insert(table.ops.end(), rows.ops.begin(), rows.ops.end());
    }
    return table;
  }();
  return kTable;
}

Platform detect_platform(std::string_view device, int rank_on_host) {
  if (device == "cpu") return cpu::detect_platform();
  if (device == "cuda") return cuda::detect_platform(rank_on_host);
  if (device.starts_with("opencl")) return opencl::detect_platform(device);
  if (device != "auto") fail("--device {} is not available; use auto, cpu, cuda or opencl", device);
  try {
    if (cuda::has_device()) return cuda::detect_platform(rank_on_host);
  } catch (const Error& error) {
    warning("CUDA cannot be used: {}", error.what());
  }
  if (std::optional<Platform> gpu = opencl::detect_gpu()) return *std::move(gpu);
  return cpu::detect_platform();
}

uint64_t least_free_memory(const Platform& platform, int ranks_on_host) {
  uint64_t least = platform.memory_bytes;
  // OpenCL's ranks take devices of one model, and it knows only their size.
  if (platform.device != Device::kCuda) return least;
  for (int index = 1; index < std::min(ranks_on_host, platform.devices); ++index)
    least = std::min(least, cuda::free_memory(index));
  return least;
}

std::vector<FoundDevice> find_devices() {
  std::vector<FoundDevice> found(1);
  found.front().flag = "cuda";
  try {
    found.front().platform = cuda::detect_platform();
  } catch (const Error& error) {
    found.front().problem = error.what();
  }
  std::ranges::move(opencl::find_devices(), std::back_inserter(found));
  found.push_back({"cpu", cpu::detect_platform()});
  return found;
}

Platform named_platform(std::string_view name) {
  constexpr uint64_t kGiB = uint64_t{1} << 30;
  const auto gpu = [](const char* model, int capability, uint64_t gib) {
    return Platform{model, Device::kCuda, "", capability, gib * kGiB, kMaxRanks};
  };
  const auto opencl = [](const char* model, uint64_t gib, uint64_t buffer_gib, Extensions extensions) {
    return Platform{model, Device::kOpenCl, "", 0, gib * kGiB, kMaxRanks, 0, "", extensions, buffer_gib * kGiB};
  };
  const auto cpu = [](const char* simd) { return Platform{simd, Device::kCpu, simd}; };
  const std::vector<Platform> known = {gpu("h100", 90, 79),
                                       gpu("h200", 90, 139),
                                       gpu("b200", 100, 178),
                                       gpu("rtx5090", 120, 31),
                                       gpu("a100", 80, 79),
                                       gpu("l40s", 89, 44),
                                       gpu("rtx4090", 89, 23),
                                       gpu("rtx3090", 86, 23),
                                       opencl("b60", 22, 4, {true, true, true, MatrixUnit::kXmx}),
                                       opencl("mi355x", 287, 244, {true, true, false, MatrixUnit::kCdna4}),
                                       cpu("avx2"),
                                       cpu("avx512"),
                                       cpu("avx512_vnni"),
                                       cpu("avx512_bf16"),
                                       cpu("amx"),
                                       cpu("neon")};
  std::vector<std::string> names;
  for (const Platform& platform : known) {
    if (platform.name == ascii_lower(name)) return platform;
    names.push_back(platform.name);
  }
  fail("--platform {} is unknown; use {}", name, join(names));
}

std::optional<Work> measure_ceilings(const Platform& platform, int threads, size_t bytes) {
  if (platform.simd.empty()) return std::nullopt;
  return cpu::measure_ceilings(platform, threads, bytes);
}

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options) {
  if (platform.device == Device::kOpenCl) return opencl::create_backend(platform, options);
  return (platform.device == Device::kCuda ? cuda::create_backend : cpu::create_backend)(platform, options);
}

}  // namespace nybble
