#include "backends/opencl/backend.h"
#include "base/error.h"

namespace nybble::opencl {
namespace {

constexpr const char* kReason = "this program was built without OpenCL; install opencl-c-headers and build it again";

}  // namespace

std::vector<FoundDevice> find_devices() { return {FoundDevice{.flag = "opencl", .problem = kReason}}; }

Platform detect_platform(std::string_view /*flag*/) { throw Error(kReason); }

std::optional<Platform> detect_gpu() { return std::nullopt; }

std::unique_ptr<Backend> create_backend(const Platform& /*platform*/, const BackendOptions& /*options*/) {
  throw Error(kReason);
}

}  // namespace nybble::opencl
