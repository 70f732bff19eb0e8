#include "backends/opencl/devices.h"

#include <CL/cl_ext.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "backends/opencl/backend.h"
#include "backends/opencl/limits.h"
#include "backends/opencl/matrix_units.h"
#include "backends/opencl/self_test.h"
#include "backends/opencl/sources.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/strings.h"

namespace nybble::opencl {
namespace {

// `list` is clGetPlatformIDs or clGetDeviceIDs, each of which has a status for an empty list.
template <typename Id>
std::vector<Id> ids_of(cl_int none, auto list, auto... subject) {
  cl_uint count = 0;
  const cl_int status = list(subject..., 0, nullptr, &count);
  if (status != none) check(status, "list its devices");
  std::vector<Id> ids(status == none ? 0 : count);
  if (!ids.empty()) check(list(subject..., count, ids.data(), nullptr), "list its devices");
  return ids;
}

struct Query {
  std::string text(cl_device_info name) const { return query_text(cl().device_info, id, name); }
  template <typename T>
  T value(cl_device_info name) const {
    return query_value<T>(cl().device_info, id, name);
  }
  bool lists(std::string_view extension) const {
    return fmt::format(" {} ", text(CL_DEVICE_EXTENSIONS)).find(fmt::format(" {} ", extension)) != std::string::npos;
  }
  // "1.2" from "OpenCL C 1.2 and more".
  std::string version(cl_device_info name) const {
    const std::string words = text(name);
    return words.substr(std::min(words.size(), words.find_first_of("0123456789")), 3);
  }

  cl_device_id id;
};

std::optional<std::string> problem_of(const Query& device, const DeviceFacts& facts) {
  if (device.value<cl_bool>(CL_DEVICE_AVAILABLE) == CL_FALSE) return "its driver says that it is not available";
  if (device.value<cl_bool>(CL_DEVICE_COMPILER_AVAILABLE) == CL_FALSE) return "its driver has no compiler";
  if (const std::string version = device.version(CL_DEVICE_OPENCL_C_VERSION); version < "1.2")
    return fmt::format("it has OpenCL C {}, and the kernels need 1.2", version);
  if (device.text(CL_DEVICE_PROFILE) != "FULL_PROFILE") return "it has only the embedded profile";
  if (device.value<cl_bool>(CL_DEVICE_ENDIAN_LITTLE) == CL_FALSE) return "it is big-endian";
  if (facts.largest_group < kWideGroup)
    return fmt::format("its work-groups hold {} items, and the kernels need {}", facts.largest_group, kWideGroup);
  if (facts.local_bytes < kLeastLocalBytes)
    return fmt::format("it has {} bytes of local memory, and the kernels need {}", facts.local_bytes, kLeastLocalBytes);
  return std::nullopt;
}

MatrixUnit matrix_unit_of(const Query& device) {
  using enum MatrixUnit;
  if (device.lists("cl_intel_subgroup_matrix_multiply_accumulate")) return kXmx;
  if (device.lists("cl_nv_device_attribute_query"))
    return device.value<cl_uint>(CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV) >= 8 ? kNvidia : kNone;
  // AMD's driver names a device by its instruction set.
  const std::string name = device.text(CL_DEVICE_NAME);
  for (const auto& [start, unit] : {std::pair("gfx90a", kCdna), std::pair("gfx94", kCdna), std::pair("gfx95", kCdna4),
                                    std::pair("gfx11", kRdna3), std::pair("gfx120", kRdna4)}) {
    if (name.starts_with(start)) return unit;
  }
  return kNone;
}

// With the matrix unit that NYBBLE_OPENCL_MATRIX names, if any, and the result of its self-test.
Platform with_tested_matrix_unit(Platform platform) {
  if (const char* variable = std::getenv("NYBBLE_OPENCL_MATRIX"); variable != nullptr && *variable != 0) {
    const auto* named = std::ranges::find(kMatrixInstances, ascii_lower(variable), &MatrixInstance::name);
    if (named == kMatrixInstances.end()) {
      std::vector<std::string> names;
      names.reserve(std::size(kMatrixInstances));
      for (const MatrixInstance& instance : kMatrixInstances) names.emplace_back(instance.name);
      fail("NYBBLE_OPENCL_MATRIX must be one of {}", join(names));
    }
    platform.extensions.matrix_unit = named->unit;
  }
  // CDNA4 has the older MFMA too.
  if (platform.extensions.matrix_unit == MatrixUnit::kCdna4 &&
      test_scaled_unit(platform, source_of("test_scaled_unit")) != SelfTest::kPassed)
    platform.extensions.matrix_unit = MatrixUnit::kCdna;
  if (platform.extensions.matrix_unit != MatrixUnit::kNone)
    platform.extensions.matrix_test = test_matrix_unit(platform, source_of("test_matrix_unit"));
  return platform;
}

void describe(DeviceFacts& facts) {
  const Query device{facts.id};
  Platform& platform = facts.found.platform;
  platform.device = Device::kOpenCl;
  platform.name = escape_controls(device.text(CL_DEVICE_NAME));
  platform.driver = escape_controls(fmt::format("{} {}", query_text(cl().platform_info, facts.driver, CL_PLATFORM_NAME),
                                                device.text(CL_DRIVER_VERSION)));
  facts.is_gpu = (device.value<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0;
  facts.shares_host_memory = device.value<cl_bool>(CL_DEVICE_HOST_UNIFIED_MEMORY) != CL_FALSE;
  const auto floats = device.value<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG);
  facts.divides_exactly = (floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
  facts.keeps_subnormals = (floats & CL_FP_DENORM) != 0;
  facts.compute_units = static_cast<int>(device.value<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS));
  facts.local_bytes = device.value<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE);
  std::vector<size_t> sides(device.value<cl_uint>(CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS));
  check(cl().device_info(facts.id, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof(size_t) * sides.size(), sides.data(), nullptr),
        "answer a query");
  facts.largest_group = std::min(device.value<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE), sides.at(0));
  // OpenCL cannot say how much is free.
  platform.memory_bytes = device.value<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE);
  if (facts.shares_host_memory) platform.memory_bytes = std::min(platform.memory_bytes, usable_memory());
  // Kernels count the floats of a buffer in 32 bits.
  platform.largest_buffer = std::min<uint64_t>(device.value<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE), uint64_t{1} << 34);

  const bool has_language_2 = device.version(CL_DEVICE_OPENCL_C_VERSION) >= "2.0";
  facts.newest_language = device.version(CL_DEVICE_VERSION) >= "3.0" ? "CL3.0" : (has_language_2 ? "CL2.0" : "CL1.2");
  const bool is_newer = facts.newest_language != "CL1.2";
  if (!environment_flag("NYBBLE_OPENCL_CORE")) {
    platform.extensions = {device.lists("cl_intel_subgroups") || (is_newer && device.lists("cl_khr_subgroups")),
                           device.lists("cl_khr_fp16"), is_newer && device.lists("cl_khr_integer_dot_product"),
                           matrix_unit_of(device)};
  }
  facts.found.problem = problem_of(device, facts);
}

bool are_alike(const Platform& one, const Platform& other) {
  return one.name == other.name && one.driver == other.driver;
}

// Some of Khronos's loaders cut up their list of drivers in the environment itself. Ranks would inherit only the first.
class KeptDriverList {
 public:
  KeptDriverList() = default;
  KeptDriverList(const KeptDriverList&) = delete;
  KeptDriverList& operator=(const KeptDriverList&) = delete;
  ~KeptDriverList() { std::ranges::copy(text_, place_); }

 private:
  char* place_ = std::getenv("OCL_ICD_FILENAMES");
  std::string text_ = place_ == nullptr ? "" : place_;
};

std::vector<DeviceFacts> list_devices() {
  const KeptDriverList kept;
  std::vector<DeviceFacts> devices;
  for (cl_platform_id driver : ids_of<cl_platform_id>(CL_PLATFORM_NOT_FOUND_KHR, cl().platform_ids)) {
    // A broken driver hides no other.
    const size_t before = devices.size();
    try {
      for (cl_device_id id : ids_of<cl_device_id>(CL_DEVICE_NOT_FOUND, cl().device_ids, driver, CL_DEVICE_TYPE_ALL))
        describe(devices.emplace_back(DeviceFacts{driver, id}));
    } catch (const Error& error) {
      devices.resize(before);
      devices.emplace_back().found.problem = error.what();
    }
  }
  if (devices.empty()) fail("no OpenCL driver offers a device; install the GPU's driver, and check access to /dev/dri");
  for (DeviceFacts& facts : devices) {
    facts.found.flag = fmt::format("opencl:{}", &facts - devices.data());
    Platform& platform = facts.found.platform;
    const auto is_alike = [&](const DeviceFacts& other) { return are_alike(platform, other.found.platform); };
    platform.index = static_cast<int>(std::count_if(devices.data(), &facts, is_alike));
    platform.devices = static_cast<int>(std::ranges::count_if(devices, is_alike));
  }
  return devices;
}

const std::vector<DeviceFacts>& all_devices() {
  static const std::vector<DeviceFacts> kDevices = list_devices();
  return kDevices;
}

// Of equals, the first.
const DeviceFacts& best_device() {
  return *std::ranges::max_element(all_devices(), {}, [](const DeviceFacts& facts) {
    return std::tuple(!facts.found.problem, facts.is_gpu, !facts.shares_host_memory,
                      facts.found.platform.memory_bytes >> 30);
  });
}

std::string complaint_of(const FoundDevice& device) {
  return fmt::format("{} cannot be used: {}", device.platform.name.empty() ? device.flag : device.platform.name,
                     device.problem.value());
}

}  // namespace

std::vector<FoundDevice> find_devices() {
  std::vector<FoundDevice> found;
  try {
    for (const DeviceFacts& facts : all_devices()) found.push_back(facts.found);
  } catch (const Error& error) {
    found.push_back(FoundDevice{.flag = "opencl", .problem = error.what()});
  }
  return found;
}

Platform detect_platform(std::string_view flag) {
  const std::vector<DeviceFacts>& devices = all_devices();
  const auto named = std::ranges::find(devices, flag, [](const DeviceFacts& facts) { return facts.found.flag; });
  if (named == devices.end() && flag != "opencl") fail("--device {} is not among those of `nybble devices`", flag);
  FoundDevice device = (named == devices.end() ? best_device() : *named).found;
  if (device.problem) throw Error(complaint_of(device));
  // Ranks take the later ones of its kind.
  device.platform.devices -= device.platform.index;
  return with_tested_matrix_unit(device.platform);
}

std::optional<Platform> detect_gpu() {
  const DeviceFacts* best = nullptr;
  try {
    best = &best_device();
  } catch (const Error&) {
    return std::nullopt;  // Most machines have no OpenCL.
  }
  if (best->is_gpu && !best->found.problem) return detect_platform("opencl");
  for (const DeviceFacts& facts : all_devices()) {
    if (facts.is_gpu) warning("{}", complaint_of(facts.found));
  }
  return std::nullopt;
}

const DeviceFacts& device_of(const Platform& platform) {
  for (const DeviceFacts& facts : all_devices()) {
    if (are_alike(platform, facts.found.platform) && platform.index == facts.found.platform.index) return facts;
  }
  fail("this machine has no {} number {} with the driver {}", platform.name, platform.index, platform.driver);
}

}  // namespace nybble::opencl
