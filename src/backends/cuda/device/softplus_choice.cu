// DeepSeek-V4's choice of experts. A block takes a row and a thread an expert. Only the best top_k of each warp can be
// chosen, so those are listed, and each finds its rank in that short list. The latency of those steps bounds it.

#include "backends/cuda/choice_launches.h"
#include "backends/cuda/device/primitives.cuh"
#include "ops/routing.h"

namespace nybble::cuda {
namespace {

__global__ void __launch_bounds__(kMaxExperts) softplus_choice(const __grid_constant__ SoftplusChoiceArgs args) {
  __shared__ uint32_t listed[kMaxExperts];  // of equal keys, the first expert's stands first
  let_next_kernel_start();
  const int lane = threadIdx.x % kWarp;
  const bool exists = threadIdx.x < args.output.columns;
  const float bias = exists ? args.biases[threadIdx.x] : 0;
  wait_for_last_kernel();
  const float logit = exists ? args.logits.row<float>(blockIdx.x)[threadIdx.x] : 0;
  const float score = sqrtf((logit < 0 ? 0 : logit) + log1pf(expf(-fabsf(logit))));
  const uint32_t key = exists ? choice_key(score + bias) : 0;

  int own_place = -1;
  const int first_place = threadIdx.x / kWarp * args.top_k;
#pragma unroll 1
  for (int place = first_place; place < first_place + args.top_k; ++place) {
    const uint32_t best = __reduce_max_sync(kAllLanes, own_place < 0 ? key : 0);
    if (lane == __ffs(__ballot_sync(kAllLanes, own_place < 0 && key == best)) - 1) {
      own_place = place;
      listed[place] = key;
    }
  }
  __syncthreads();
  int before = 0;
#pragma unroll 8
  for (int place = 0; place < blockDim.x / kWarp * args.top_k; ++place)
    before += (place < own_place ? listed[place] >= key : listed[place] > key) ? 1 : 0;
  const float logarithm = __logf(score);
  const float chosen = logarithm < args.least_chosen ? args.least_chosen : logarithm;
  if (exists)
    args.output.row<float>(blockIdx.x)[threadIdx.x] = own_place >= 0 && before < args.top_k ? chosen : args.not_chosen;
}

}  // namespace

cudaError_t launch_softplus_choice(const Queue& queue, const SoftplusChoiceArgs& args, int rows) {
  static_assert(kMaxChoices <= kWarp);
  return launch(queue, softplus_choice, rows, round_up(args.output.columns, kWarp), 0, args);
}

}  // namespace nybble::cuda
