#include "backends/cuda/backend.h"
#include "base/error.h"

namespace nybble::cuda {
namespace {

constexpr const char* kReason = "this program was built without CUDA; install CUDA 12.5 or later and run scripts/build";

}  // namespace

bool has_device() { return false; }

Platform detect_platform(int /*rank_on_host*/) { throw Error(kReason); }

uint64_t free_memory(int /*index*/) { throw Error(kReason); }

std::unique_ptr<Backend> create_backend(const Platform& /*platform*/, const BackendOptions& /*options*/) {
  throw Error(kReason);
}

std::unique_ptr<DenseAlgebra> open_dense_algebra() { throw Error(kReason); }

}  // namespace nybble::cuda
