#pragma once

#include <array>
#include <memory>

#include "backends/cuda/delta_net_launches.h"
#include "backends/cuda/launches.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/warpgroup_tiles.h"
#include "backends/gpu/portable_kernel.h"
#include "base/thread_pool.h"
#include "ops/backend.h"

namespace nybble::cuda {

// Memory that all layers share. It grows as they load, so they must look it up at each call.
class Scratch {
 public:
  void reserve(size_t bytes) {
    if (bytes <= buffer_.size()) return;
    buffer_ = {};
    buffer_ = DeviceBuffer(bytes);
  }
  template <typename T>
  T* as() const {
    return buffer_.as<T>();
  }

 private:
  DeviceBuffer buffer_;
};

// What the last prologue left in Context::activations, if all that it did was a norm.
struct NormalizedRows {
  std::shared_ptr<const RmsNorm> norm;
  const void* input = nullptr;
  int rows = 0;
};

// What the layers of one back end share.
struct Context {
  BackendOptions options;
  ThreadPool pool;  // for repacking
  Queue queue;
  DeviceStep step;
  gpu::PortableStep portable_step{options.limits};
  const int32_t* portable_words = nullptr;  // on the device
  Scratch activations;                      // a product's prepared input, or attention's queries
  NormalizedRows normalized;
  Scratch input_scales;
  Scratch rotated;  // two fp32 copies of a product's input
  Scratch dequantized;
  Scratch partials;  // of attention, or of a product's segments
  Scratch route_pairs;
  Scratch route_tiles;
  DeviceRoutes routes;
  bool routes_are_old = false;
  Products expert_products = Products::kWarpgroups;  // the least of any bank, which limits the router's tiles
  Scratch index_queries;
  Scratch block_keys;
  Scratch kept_blocks;
  DeltaStep delta_step;
  Scratch delta_mixed;
  Scratch delta_records;
  DeviceBuffer arrivals;
  PinnedMemory staging;
  size_t staging_bytes = 0;
};

std::unique_ptr<Linear> load_bank(Context& context, std::string_view kernel, const LinearBank& bank);
std::unique_ptr<OpKernel> load_rms_norm(Context& context, const OpProblem& problem);
std::unique_ptr<Router> load_router(Context& context, const Routing& routing);
std::unique_ptr<Attention> load_attention(Context& context, std::string_view kernel, const AttentionLayer& layer);
std::unique_ptr<OpKernel> load_delta_net(Context& context, const OpProblem& problem);
std::unique_ptr<OpKernel> load_portable_op(Context& context, const OpProblem& problem);

}  // namespace nybble::cuda
