#pragma once

// What the kernels of one OpenCL back end share: the queue, the running step, the last router's choices and scratch
// buffers. backend.cpp owns it, and the host code of each kernel takes it.

#include "backends/opencl/device_step.h"
#include "backends/opencl/limits.h"
#include "backends/opencl/queue.h"
#include "ops/backend.h"

namespace nybble::opencl {

// What the last router chose.
class Routes {
 public:
  explicit Routes(Queue& queue) : queue_(queue), sort_(queue, "sort_pairs", kWideGroup) {}

  void reserve(size_t pairs, int experts);
  void renew() { is_sorted_ = false; }
  // Fills `sorted` and `starts`, unless that is done. A few pairs are multiplied one by one, and never need it.
  void sort(int pairs, int experts);

  Buffer choices;
  Buffer weights;
  Buffer sorted;
  Buffer starts;

 private:
  Queue& queue_;
  Launcher sort_;
  bool is_sorted_ = false;
};

// What the layers of one back end share.
struct Context {
  BackendOptions options;
  ThreadPool pool;  // for repacking
  Queue queue;
  DeviceStep step{queue, options.limits};
  Routes routes{queue};
  Buffer sampled = queue.allocate(sizeof(int32_t) * options.limits.outputs);
  Buffer prepared;   // a GEMM's input, or attention's queries
  Buffer spare;      // that input while it is transformed, or the partial results of a GEMM or of attention
  Buffer converted;  // that input as a matrix unit takes it
  Buffer input_scales;
  Buffer input_codes;
  Buffer block_keys;
  Buffer kept_blocks;
};

inline GatingArgs args_of(const Gating& gating) { return {gating.alpha, gating.limit, gating.offset, gating.cubic}; }

Context& context_of(Backend& backend);

std::unique_ptr<Linear> emulate_linear(Context& context, const GroupedLinear& grouped);
std::unique_ptr<Router> load_router(Context& context, const Routing& routing);
std::unique_ptr<Attention> emulate_attention(Context& context, const AttentionLayer& layer);
std::unique_ptr<OpKernel> load_portable_op(Context& context, const OpProblem& problem);

}  // namespace nybble::opencl
