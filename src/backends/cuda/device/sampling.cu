// Sampling, as ops/sampling.h defines it, with no sort. All atomics are on integers, so results repeat.
//
// Top-k and top-p become a cut-off below the highest logit, which a radix select finds in three passes each. The draw
// is an argmax of logit plus Gumbel noise, with a row split over blocks. The passes over a row's logits bound the time.

#include <cub/block/block_scan.cuh>

#include "backends/cuda/device/primitives.cuh"

namespace nybble::cuda {
namespace {

using Weight = unsigned long long;

constexpr int kFilterThreads = 1024;
constexpr int kDrawThreads = 256;
constexpr int kTokensPerDrawBlock = 4 * kDrawThreads;
constexpr unsigned long long kNotFinite = ~0ULL;

// How far a logit lies under the highest, in 2^-26 nats. It saturates at 64 nats, which no noise can make up.
NYBBLE_DEVICE uint32_t to_distance(float nats) { return __float2uint_rz(nats * 0x1p26F); }
NYBBLE_DEVICE uint32_t distance_of(float logit, float highest, float temperature) {
  return to_distance(__fdividef(highest - logit, temperature));
}

// Leaves each token's raw logit in place of its bias, for report().
__global__ void __launch_bounds__(kFilterThreads) penalize(const DeviceStep step, const Matrix logits) {
  wait_for_last_kernel();
  const SamplingRow row = step.sampling[blockIdx.x];
  float* values = logits.row<float>(blockIdx.x);
  for (int i = row.seen.begin + threadIdx.x; i < row.seen.end; i += blockDim.x) {
    const SeenToken seen = step.seen[i];
    step.seen[i].bias = values[seen.token];
    values[seen.token] = row.adjust(values[seen.token], seen);
  }
  if (row.mask < 0) return;
  __syncthreads();
#pragma unroll 8
  for (int token = threadIdx.x; token < logits.columns; token += blockDim.x) {
    if ((step.masks[row.mask + token / 32] >> (token % 32) & 1) == 0) values[token] = kMaskedLogit;
  }
}

// The least distance up to which the tokens within `farthest` weigh `target_of(their total)`, found 11 bits at a time.
template <typename DistanceAt, typename WeightOf, typename TargetOf>
NYBBLE_DEVICE uint32_t find_cut(int tokens, uint32_t farthest, Weight* bins, DistanceAt distance_at, WeightOf weight_of,
                                TargetOf target_of) {
  using Scan = cub::BlockScan<Weight, kFilterThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ uint32_t found_bin;
  __shared__ Weight found_rest;
  uint32_t cut = 0;
  Weight target = 0;
  for (int high = 32; high > 0; high -= 11) {
    const int low = max(0, high - 11);
    bins[2 * threadIdx.x] = bins[2 * threadIdx.x + 1] = 0;
    __syncthreads();
#pragma unroll 8
    for (int token = threadIdx.x; token < tokens; token += kFilterThreads) {
      const uint32_t distance = distance_at(token);
      if (distance > farthest || (high < 32 && (distance ^ cut) >> high != 0)) continue;
      if (const Weight weight = weight_of(distance)) atomicAdd(&bins[(distance ^ cut) >> low], weight);
    }
    __syncthreads();
    const Weight first = bins[2 * threadIdx.x];
    const Weight both = first + bins[2 * threadIdx.x + 1];
    Weight before = 0;
    Weight total = 0;
    Scan(scan_storage).ExclusiveSum(both, before, total);
    if (high == 32) target = max(1ULL, target_of(total));
    if (before < target && target <= before + both) {
      const bool second = target > before + first;
      found_bin = 2 * threadIdx.x + second;
      found_rest = target - before - (second ? first : 0);
    }
    __syncthreads();
    if (target > total) return farthest;
    cut |= found_bin << low;
    target = found_rest;
  }
  return cut;
}

// A block finds how far under the highest logit of its row a token may lie.
__global__ void __launch_bounds__(kFilterThreads)
    filter(const DeviceStep step, const Matrix logits, DrawState* states) {
  __shared__ Weight bins[2 * kFilterThreads];
  wait_for_last_kernel();
  const SamplingRow row = step.sampling[blockIdx.x];
  if (!row.filters()) return;
  const float* values = logits.row<float>(blockIdx.x);
  float highest = -INFINITY;
#pragma unroll 8
  for (int token = threadIdx.x; token < logits.columns; token += kFilterThreads)
    highest = fmaxf(highest, values[token]);
  highest = reduce_block(highest, -INFINITY, Larger());

  const auto distance_at = [&](int token) { return distance_of(values[token], highest, row.temperature); };
  uint32_t farthest = min(to_distance(-logf(row.min_p)), 0xFFFFFFFE);
  if (row.top_k > 0) {
    farthest = find_cut(
        logits.columns, farthest, bins, distance_at, [](uint32_t) { return Weight{1}; },
        [&](Weight) { return static_cast<Weight>(row.top_k); });
  }
  if (row.top_p < 1) {
    farthest = find_cut(
        logits.columns, farthest, bins, distance_at,
        [](uint32_t distance) { return __float2ull_rn(__expf(distance * -0x1p-26F) * 0x1p38F); },
        [&](Weight total) { return __double2ull_ru(static_cast<double>(total) * row.top_p); });
  }
  if (threadIdx.x != 0) return;
  states[blockIdx.x].highest = highest;
  states[blockIdx.x].farthest_kept = farthest;
}

// Ordered by score, and then by the lower token.
NYBBLE_DEVICE unsigned long long rank_of(float score, int token) {
  const uint32_t bits = float_bits(score == 0 ? 0.0F : score);
  return static_cast<unsigned long long>(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~static_cast<uint32_t>(token);
}

// Blocks in y share a row; the last to finish writes its token.
__global__ void __launch_bounds__(kDrawThreads) draw(const DeviceStep step, const Matrix logits, DrawState* states) {
  const SamplingRow row = step.sampling[blockIdx.x];
  wait_for_last_kernel();
  DrawState& state = states[blockIdx.x];
  unsigned long long best = 0;
#pragma unroll
  for (int i = 0; i < kTokensPerDrawBlock; i += kDrawThreads) {
    const int token = blockIdx.y * kTokensPerDrawBlock + i + threadIdx.x;
    if (token >= logits.columns) break;
    const float logit = logits.row<float>(blockIdx.x)[token];
    if (!isfinite(logit)) best = kNotFinite;
    if (row.filters() && distance_of(logit, state.highest, row.temperature) > state.farthest_kept) continue;
    best = max(best, rank_of(row.score(logit, token), token));
  }
  best = reduce_block(best, 0ULL, Larger());
  if (threadIdx.x == 0) atomicMax(&state.best, best);
  if (!arrives_last(&state.arrivals, gridDim.y) || threadIdx.x != 0) return;
  best = atomicExch(&state.best, 0);
  step.sampled[blockIdx.x] = best == kNotFinite ? kNonFiniteLogits : static_cast<int32_t>(~static_cast<uint32_t>(best));
}

// A block reads the raw logits of its row. Each of the likeliest tokens takes a pass, for the best under the last.
__global__ void __launch_bounds__(kFilterThreads)
    summarize(const DeviceStep step, const Matrix logits, DrawState* states) {
  wait_for_last_kernel();
  const SamplingRow row = step.sampling[blockIdx.x];
  if (row.logprobs < 0) return;
  const float* values = logits.row<float>(blockIdx.x);
  const auto best_under = [&](unsigned long long bound) {
    unsigned long long best = 0;
#pragma unroll 8
    for (int token = threadIdx.x; token < logits.columns; token += kFilterThreads) {
      const unsigned long long rank = rank_of(values[token], token);
      if (rank < bound) best = max(best, rank);
    }
    return reduce_block(best, 0ULL, Larger());
  };
  const auto token_of = [&](unsigned long long rank) {
    return static_cast<int>(min(~static_cast<uint32_t>(rank), logits.columns - 1U));
  };
  unsigned long long best = best_under(~0ULL);
  const float highest = values[token_of(best)];
  const float target = row.target < 0 ? INFINITY : values[row.target];
  float total = 0;
  float above = 0;
#pragma unroll 8
  for (int token = threadIdx.x; token < logits.columns; token += kFilterThreads) {
    total += expf(values[token] - highest);
    above += values[token] > target ? 1 : 0;
  }
  const float log_total = logf(reduce_block(total, 0.0F, Add()));
  above = reduce_block(above, 0.0F, Add());
  TokenScores& scores = step.scores[blockIdx.x];
  const int count = min(row.logprobs, logits.columns);
  for (int place = 0; place < count; ++place) {
    if (place > 0 && row.listed < 0) best = best_under(best);
    const int token = row.listed < 0 ? token_of(best) : static_cast<int>(step.masks[row.listed + place]);
    if (threadIdx.x == 0) scores.likeliest[place] = {token, values[token] - highest - log_total};
  }
  if (threadIdx.x != 0) return;
  scores.count = count;
  scores.rank = static_cast<int>(above) + 1;
  states[blockIdx.x].raw_highest = highest;
  states[blockIdx.x].log_total = log_total;
}

__global__ void report(const DeviceStep step, const Matrix logits, const DrawState* states) {
  wait_for_last_kernel();
  const SamplingRow row = step.sampling[blockIdx.x];
  const int token = row.target >= 0 ? row.target : step.sampled[blockIdx.x];
  if (row.logprobs < 0 || token < 0) return;
  float raw = -INFINITY;
  for (int i = row.seen.begin + threadIdx.x; i < row.seen.end; i += blockDim.x) {
    if (step.seen[i].token == token) raw = step.seen[i].bias;
  }
  raw = reduce_block(raw, -INFINITY, Larger());
  if (threadIdx.x != 0) return;
  if (raw == -INFINITY) raw = logits.row<float>(blockIdx.x)[token];
  const float logprob = raw - states[blockIdx.x].raw_highest - states[blockIdx.x].log_total;
  step.scores[blockIdx.x].chosen = {token, logprob};
  if (!isfinite(logprob)) step.sampled[blockIdx.x] = kNonFiniteLogits;
}

}  // namespace

cudaError_t launch_sampling(const Queue& queue, const DeviceStep& step, const Matrix& logits, DrawState* states) {
  cudaError_t status = cudaSuccess;
  const auto then = [&](bool needed, auto kernel, dim3 blocks, int threads, auto... more) {
    if (needed && status == cudaSuccess) status = launch(queue, kernel, blocks, threads, 0, step, logits, more...);
  };
  then(step.reports, summarize, step.outputs, kFilterThreads, states);
  then(step.penalizes, penalize, step.outputs, kFilterThreads);
  then(step.filters, filter, step.outputs, kFilterThreads, states);
  then(true, draw, dim3(step.outputs, ceil_div(logits.columns, kTokensPerDrawBlock)), kDrawThreads, states);
  then(step.reports, report, step.outputs, kDrawThreads, states);
  return status;
}

}  // namespace nybble::cuda
