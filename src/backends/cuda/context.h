#pragma once

// What all kernels of one CUDA back end share: its stream, the running step and scratch memory.

#include <array>
#include <memory>

#include "backends/cuda/delta_net_launches.h"
#include "backends/cuda/device_step.h"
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

// Scratch for device/mail.cuh, which kernels leave as empty as they found it.
class Mailbox {
 public:
  void reserve(size_t bytes, cudaStream_t stream) {
    if (bytes <= buffer_.size()) return;
    buffer_ = DeviceBuffer(bytes);
    check(cudaMemsetAsync(buffer_.as<void>(), 0xFF, bytes, stream));
  }
  uint32_t* words() const { return buffer_.as<uint32_t>(); }

 private:
  DeviceBuffer buffer_;
};

// What the layers of one back end share.
struct Context {
  BackendOptions options;
  ThreadPool pool;  // for repacking
  Queue queue;
  DeviceStep step;
  std::vector<SequenceSpan> spans;    // the step's, on the host
  std::vector<SequenceSpan> prompts;  // those that have query tiles, in the order of these
  bool has_lone_tokens = false;       // each sequence has one row, and sees no key that another writes in this step
  bool has_few_keys = false;          // so attention leaves memory idle, and the L2 cache as it is
  gpu::PortableStep portable_step{options.limits};
  const int32_t* portable_words = nullptr;  // on the device
  Scratch activations;                      // a GEMM's prepared input, or attention's queries
  Scratch input_scales;
  Scratch rotated;  // two fp32 copies of a GEMM's input
  Scratch dequantized;
  Scratch partials;  // of attention, or of a GEMM's segments
  Mailbox mailbox;
  Prefetch prefetch_limits;
  size_t max_streamed_bytes = 0;  // of Queue::next_reads_once
  Scratch route_pairs;
  Scratch route_tiles;
  DeviceRoutes routes;
  // The least of any grouped GEMM, which limits the router's tiles.
  TensorCores expert_cores = TensorCores::kWarpgroups;
  Scratch widened_cache;  // a bf16 copy of the FP8 pages that prompts attend to
  Scratch widened_tables;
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

// Loading may move the scratch memory, so this drops the graphs that point into it.
Context& context_for_loading(Backend& backend);

std::unique_ptr<Linear> emulate_linear(Context& context, const GroupedLinear& grouped);
std::unique_ptr<Attention> emulate_attention(Context& context, const AttentionLayer& layer);
std::unique_ptr<Router> load_router(Context& context, const Routing& routing);
std::unique_ptr<OpKernel> load_portable_op(Context& context, const OpProblem& problem);

}  // namespace nybble::cuda
