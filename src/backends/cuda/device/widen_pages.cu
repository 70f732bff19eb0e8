// Copies pages of an FP8 cache to bf16, exactly and without their scales, for the wgmma kernel to read. That reads each
// key once for every 128 queries, so widening it once beforehand costs next to nothing.
//
// A block takes one page, with all its KV heads, and a thread 16 channels at a time. Memory bounds it.

#include "backends/cuda/device/attention_warp.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    widen_pages(const __grid_constant__ AttentionArgs args, const __grid_constant__ Widening widening) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const Widening::Run run = widening.runs[blockIdx.y];
  if (blockIdx.x >= run.pages) return;
  const int entry = run.first_entry + blockIdx.x;
  const size_t copy = run.first_copy + blockIdx.x;
  if (threadIdx.x == 0) widening.page_tables[entry] = static_cast<int32_t>(copy);
  const size_t chunks = kv_page_bytes(args.shape, args.channels) / sizeof(uint4);
  const uint4* __restrict__ from = static_cast<const uint4*>(args.cache) + args.step.pages[entry] * chunks;
  uint4* __restrict__ to = reinterpret_cast<uint4*>(widening.cache) + 2 * copy * chunks;
#pragma unroll 4
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) widen_chunk(__ldcg(from + chunk), to + 2 * chunk);
}

}  // namespace

cudaError_t launch_widening(const Queue& queue, const AttentionArgs& args, const Widening& widening) {
  int longest = 0;
  for (int i = 0; i < widening.sequences; ++i) longest = std::max(longest, widening.runs[i].pages);
  return launch(queue, widen_pages, dim3(longest, widening.sequences), kThreads, 0, args, widening);
}

}  // namespace nybble::cuda
