#include "backends/cpu/backend.h"

#include "backends/reference/host_backend.h"
#include "base/machine.h"

namespace nybble::cpu {

Platform detect_platform() { return {.name = "this CPU", .device = Device::kCpu, .memory_bytes = usable_memory()}; }

std::unique_ptr<Backend> create_backend(const Platform& /*platform*/, const BackendOptions& options) {
  return std::make_unique<reference::HostBackend>(options);
}

}  // namespace nybble::cpu
