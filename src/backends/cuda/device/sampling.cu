// Sampling, as ops/sampling.h defines it, with no sort. All atomics are on integers, so results repeat.
//
// One block cannot read a row of logits in good time. So many blocks first survey it, and note the largest of each
// segment. Top-k, min-p and the likeliest tokens then concern only a few segments, which one block a row looks into.
// Where top-p must weigh more than a few, all blocks share that search. Launches, and not memory, bound a single row.

#include <cub/block/block_scan.cuh>

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/sampling_launches.h"

namespace nybble::cuda {
namespace {

using Weight = unsigned long long;

constexpr int kFilterThreads = kCutBins / 2;
constexpr int kCutBits = 11;  // of a distance, that a round of a search finds
constexpr int kSurveyWarps = 8;
constexpr int kFewSegments = 32;
// A shared search adds the two halves of its weights apart, in 32 bits, which so many tokens cannot overflow.
constexpr int kHalfWeightBits = 19;
constexpr int kTokensPerSearchBlock = 7 * kFilterThreads;
constexpr int kDrawThreads = 256;
constexpr int kTokensPerDrawTurn = 4 * kDrawThreads;
constexpr unsigned long long kNotFinite = ~0ULL;

// How far a logit lies under the highest, in 2^-26 nats. It saturates at 64 nats, which no noise can make up.
NYBBLE_DEVICE uint32_t to_distance(float nats) { return __float2uint_rz(nats * 0x1p26F); }
NYBBLE_DEVICE uint32_t distance_of(float logit, float highest, float temperature) {
  return to_distance(__fdividef(highest - logit, temperature));
}

NYBBLE_DEVICE Weight weight_at(uint32_t distance) { return __float2ull_rn(__expf(distance * -0x1p-26F) * 0x1p38F); }
NYBBLE_DEVICE Weight share_of(Weight total, float top_p) { return __double2ull_ru(static_cast<double>(total) * top_p); }

// Ordered by score, and then by the lower token.
NYBBLE_DEVICE unsigned long long rank_of(float score, int token) {
  const uint32_t bits = float_bits(score == 0 ? 0.0F : score);
  return static_cast<unsigned long long>(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~static_cast<uint32_t>(token);
}
NYBBLE_DEVICE int token_of(unsigned long long rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }
NYBBLE_DEVICE float score_of(unsigned long long rank) {
  const auto key = static_cast<uint32_t>(rank >> 32);
  return bits_float(key >> 31 ? key & 0x7FFFFFFF : ~key);
}

// The output that a block works on.
struct Output {
  NYBBLE_DEVICE Output(const DeviceStep& step, const Matrix& logits, const SamplingMemory& memory)
      : row(step.sampling[blockIdx.x]),
        values(logits.row<float>(blockIdx.x)),
        segment_count(ceil_div(logits.columns, kSegmentTokens)),
        segments(memory.segments + blockIdx.x * segment_count),
        state(memory.states[blockIdx.x]) {
    let_next_kernel_start();
    wait_for_last_kernel();
  }

  NYBBLE_DEVICE unsigned long long best_of_segments() const {
    unsigned long long best = 0;
    for (int i = threadIdx.x; i < segment_count; i += blockDim.x) best = max(best, segments[i].best);
    return reduce_block(best, 0ULL, Larger());
  }

  SamplingRow row;
  float* values;
  int segment_count;
  LogitSegment* segments;
  DrawState& state;
};

// A warp takes a segment: of the raw logits for the scores, or else of the adjusted ones, which it also masks.
template <bool kRaw>
__global__ void __launch_bounds__(kSurveyWarps* kWarp)
    survey(const DeviceStep step, const Matrix logits, const SamplingMemory memory) {
  constexpr int kOwn = kSegmentTokens / kWarp;
  const Output output(step, logits, memory);
  const SamplingRow& row = output.row;
  const int segment = blockIdx.y * kSurveyWarps + threadIdx.x / kWarp;
  if (segment >= output.segment_count || (kRaw ? row.logprobs < 0 : row.mask < 0 && !row.filters())) return;
  const int lane = threadIdx.x % kWarp;
  const auto token_at = [&](int i) { return segment * kSegmentTokens + i * kWarp + lane; };
  float own[kOwn];
  uint32_t allowed[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const bool exists = token_at(i) < logits.columns;
    own[i] = exists ? output.values[token_at(i)] : -INFINITY;
    allowed[i] = !kRaw && exists && row.mask >= 0 ? step.masks[row.mask + token_at(i) / 32] : ~0U;
  }
  unsigned long long best = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if ((allowed[i] >> lane & 1) == 0) output.values[token_at(i)] = own[i] = kMaskedLogit;
    if (token_at(i) < logits.columns) best = max(best, rank_of(own[i], token_at(i)));
  }
  best = reduce_lanes(best, kWarp, Larger());
  float total = 0;
  if (kRaw) {
#pragma unroll
    for (const float value : own) total += expf(value - score_of(best));
    total = reduce_lanes(total, kWarp, Add());
  }
  if (lane == 0) output.segments[segment] = {best, total};
}

// Each of the likeliest tokens is the best of all segments. Its own segment is then read again for its next best.
__global__ void __launch_bounds__(kSegmentTokens)
    summarize(const DeviceStep step, const Matrix logits, const SamplingMemory memory) {
  const Output output(step, logits, memory);
  const SamplingRow& row = output.row;
  if (row.logprobs < 0) return;
  unsigned long long best = output.best_of_segments();
  const float highest = score_of(best);
  float total = 0;
  for (int i = threadIdx.x; i < output.segment_count; i += kSegmentTokens)
    total += output.segments[i].total * expf(score_of(output.segments[i].best) - highest);
  const float log_total = logf(reduce_block(total, 0.0F, Add()));
  float above = 0;
  if (row.target >= 0) {
    const float target = output.values[row.target];
#pragma unroll 32
    for (int token = threadIdx.x; token < logits.columns; token += kSegmentTokens)
      above += output.values[token] > target ? 1 : 0;
    above = reduce_block(above, 0.0F, Add());
  }
  TokenScores& scores = step.scores[blockIdx.x];
  const int count = min(row.logprobs, logits.columns);
  if (row.listed >= 0 && threadIdx.x < count) {
    const auto token = static_cast<int>(step.masks[row.listed + threadIdx.x]);
    scores.likeliest[threadIdx.x] = {token, output.values[token] - highest - log_total};
  }
  for (int place = 0; row.listed < 0 && place < count; ++place) {
    if (threadIdx.x == 0) scores.likeliest[place] = {token_of(best), score_of(best) - highest - log_total};
    if (place + 1 == count) break;
    const int segment = token_of(best) / kSegmentTokens;
    const int token = segment * kSegmentTokens + threadIdx.x;
    const unsigned long long own = token < logits.columns ? rank_of(output.values[token], token) : 0;
    const unsigned long long next = reduce_block(own < best ? own : 0, 0ULL, Larger());
    if (threadIdx.x == segment % kSegmentTokens) output.segments[segment].best = next;
    best = output.best_of_segments();
  }
  if (threadIdx.x != 0) return;
  scores.count = count;
  scores.rank = static_cast<int>(above) + 1;
  output.state.raw_highest = highest;
  output.state.log_total = log_total;
}

// Leaves each token's raw logit in place of its bias, for report(). An entry for the token that the last step sampled
// becomes that token's, unless it has one already; then it stays negative.
__global__ void __launch_bounds__(kFilterThreads)
    penalize(const DeviceStep step, const Matrix logits, const SamplingMemory memory) {
  const Output output(step, logits, memory);
  const SamplingRow& row = output.row;
  const int last = row.seen.size() > 0 ? step.seen[row.seen.end - 1].token : 0;
  const int awaited = last < 0 ? resolve_token(last, step.sampled) : -1;
  const auto adjust = [&](int i, const SeenToken& seen) {
    const float raw = output.values[seen.token];
    step.seen[i] = {seen.token, 0, raw};
    output.values[seen.token] = row.adjust(raw, seen.token == awaited ? seen.generated_again() : seen);
  };
  __syncthreads();
  bool has_entry = false;
  for (int i = row.seen.begin + threadIdx.x; i < row.seen.end - (last < 0 ? 1 : 0); i += blockDim.x) {
    const SeenToken seen = step.seen[i];
    has_entry = has_entry || seen.token == awaited;
    adjust(i, seen);
  }
  if (!__syncthreads_or(has_entry) && last < 0 && threadIdx.x == 0) adjust(row.seen.end - 1, {awaited});
}

// A search for the least distance up to which the tokens weigh some target. Each round sorts those that agree with the
// bits found so far into bins by the next bits, from bit `high` down.
struct Search {
  uint32_t cut = 0;
  Weight target = 0;  // what the bins before the cut's leave of it

  static NYBBLE_DEVICE int low_of(int high) { return max(0, high - kCutBits); }
  // -1 if it is in none.
  NYBBLE_DEVICE int bin_of(uint32_t distance, int high) const {
    return high < 32 && (distance ^ cut) >> high != 0 ? -1 : static_cast<int>((distance ^ cut) >> low_of(high));
  }

  // Thread i has bins 2i and 2i + 1. False if all together weigh too little.
  NYBBLE_DEVICE bool narrow(int high, Weight first, Weight second, const auto& target_of) {
    using Scan = cub::BlockScan<Weight, kFilterThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    __shared__ uint32_t found_bin;
    __shared__ Weight found_rest;
    Weight before = 0;
    Weight total = 0;
    Scan(storage).ExclusiveSum(first + second, before, total);
    if (high == 32) target = max(1ULL, target_of(total));
    if (before < target && target <= before + first + second) {
      const bool is_second = target > before + first;
      found_bin = 2 * threadIdx.x + is_second;
      found_rest = target - before - (is_second ? first : 0);
    }
    __syncthreads();
    if (target > total) return false;
    cut |= found_bin << low_of(high);
    target = found_rest;
    return true;
  }
};

// One block's search among `count` distances, of which those past `farthest` are left out.
NYBBLE_DEVICE uint32_t find_cut(int count, uint32_t farthest, Weight* bins, const auto& distance_at,
                                const auto& weight_of, const auto& target_of) {
  Search search;
#pragma unroll 1
  for (int high = 32; high > 0; high -= kCutBits) {
    bins[2 * threadIdx.x] = bins[2 * threadIdx.x + 1] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kFilterThreads) {
      const uint32_t distance = distance_at(i);
      const int bin = distance > farthest ? -1 : search.bin_of(distance, high);
      if (const Weight weight = bin < 0 ? 0 : weight_of(distance)) atomicAdd(&bins[bin], weight);
    }
    __syncthreads();
    if (!search.narrow(high, bins[2 * threadIdx.x], bins[2 * threadIdx.x + 1], target_of)) return farthest;
  }
  return search.cut;
}

// A block finds how far under the highest logit of its row a token may lie.
__global__ void __launch_bounds__(kFilterThreads)
    filter(const DeviceStep step, const Matrix logits, const SamplingMemory memory) {
  __shared__ Weight bins[kCutBins];
  __shared__ int near_segments;
  const Output output(step, logits, memory);
  const SamplingRow& row = output.row;
  if (!row.filters()) return;
  if (threadIdx.x == 0) near_segments = 0;
  const float highest = score_of(output.best_of_segments());
  const auto nearest_in = [&](int segment) {
    return distance_of(score_of(output.segments[segment].best), highest, row.temperature);
  };
  const auto one = [](uint32_t) { return Weight{1}; };
  const auto top_k = [&](Weight) { return static_cast<Weight>(row.top_k); };

  uint32_t farthest = min(to_distance(-logf(row.min_p)), 0xFFFFFFFE);
  // The k-th token is no farther than the best of the k-th segment.
  if (row.top_k > 0) farthest = find_cut(output.segment_count, farthest, bins, nearest_in, one, top_k);
  for (int segment = threadIdx.x; segment < output.segment_count; segment += kFilterThreads) {
    if (nearest_in(segment) <= farthest) output.segments[atomicAdd(&near_segments, 1)].listed = segment;
  }
  __syncthreads();
  const int count = near_segments * kSegmentTokens;
  const auto distance_at = [&](int i) {
    const int token = output.segments[i / kSegmentTokens].listed * kSegmentTokens + i % kSegmentTokens;
    return token < logits.columns ? distance_of(output.values[token], highest, row.temperature) : 0xFFFFFFFF;
  };
  if (row.top_k > 0) farthest = find_cut(count, farthest, bins, distance_at, one, top_k);
  const bool shares_search = row.top_p < 1 && near_segments > kFewSegments;
  if (row.top_p < 1 && !shares_search) {
    farthest = find_cut(
        count, farthest, bins, distance_at, [](uint32_t distance) { return weight_at(distance); },
        [&](Weight total) { return share_of(total, row.top_p); });
  }
  if (threadIdx.x != 0) return;
  output.state.highest = highest;
  output.state.farthest_kept = farthest;
  output.state.is_searching = shares_search;
  output.state.cut = 0;
}

// One round of top-p's search. Blocks in y share a row, and the last to finish narrows the cut.
__global__ void __launch_bounds__(kFilterThreads)
    search_together(const DeviceStep step, const Matrix logits, const SamplingMemory memory, int high) {
  __shared__ uint32_t halves[2][kCutBins];
  const Output output(step, logits, memory);
  DrawState& state = output.state;
  if (!output.row.filters() || !state.is_searching) return;
  Search search = {state.cut, state.target};
  const int own = 2 * threadIdx.x;
  halves[0][own] = halves[0][own + 1] = halves[1][own] = halves[1][own + 1] = 0;
  uint32_t distances[kTokensPerSearchBlock / kFilterThreads];
  int token = blockIdx.y * kTokensPerSearchBlock + threadIdx.x;
#pragma unroll
  for (uint32_t& distance : distances) {
    distance = token < logits.columns ? distance_of(output.values[token], state.highest, output.row.temperature) : ~0U;
    token += kFilterThreads;
  }
  const uint32_t farthest = state.farthest_kept;
  __syncthreads();
#pragma unroll
  for (const uint32_t distance : distances) {
    const int bin = distance > farthest ? -1 : search.bin_of(distance, high);
    if (bin < 0) continue;
    const Weight weight = weight_at(distance);
    if (weight > 0) atomicAdd(&halves[0][bin], static_cast<uint32_t>(weight % (1U << kHalfWeightBits)));
    if (weight >> kHalfWeightBits > 0) atomicAdd(&halves[1][bin], static_cast<uint32_t>(weight >> kHalfWeightBits));
  }
  __syncthreads();
  Weight* bins = memory.bins + blockIdx.x * kCutBins;
  for (const int bin : {own, own + 1}) {
    if (const Weight weight = halves[0][bin] + (Weight{halves[1][bin]} << kHalfWeightBits))
      atomicAdd(bins + bin, weight);
  }
  if (!arrives_last(&state.arrivals, gridDim.y)) return;
  const bool found = search.narrow(high, atomicExch(bins + own, 0), atomicExch(bins + own + 1, 0),
                                   [&](Weight total) { return share_of(total, output.row.top_p); });
  if (threadIdx.x != 0) return;
  state.is_searching = found;
  state.cut = search.cut;
  state.target = search.target;
  if (found && Search::low_of(high) == 0) state.farthest_kept = search.cut;
}

// Never below SamplingRow::score(), whose two exact logarithms take most of a draw: -log(1 - u) is at least u, and the
// margin is far more than the fast logarithm's error.
NYBBLE_DEVICE float score_bound(const SamplingRow& row, float logit, int token) {
  return logit - row.temperature * (__logf(row.uniform(token)) - 0.001F);
}

// Blocks in y share a row; the last to finish writes its token.
__global__ void __launch_bounds__(kDrawThreads)
    draw(const DeviceStep step, const Matrix logits, const SamplingMemory memory) {
  const SamplingRow row = step.sampling[blockIdx.x];
  int32_t* delivered = *memory.delivery;
  wait_for_last_kernel();
  DrawState& state = memory.states[blockIdx.x];
  unsigned long long best = 0;
  float to_beat = -INFINITY;  // the warp's best score before this turn
#pragma unroll 1
  for (int first = blockIdx.y * kTokensPerDrawTurn; first < logits.columns; first += gridDim.y * kTokensPerDrawTurn) {
    float own[kTokensPerDrawTurn / kDrawThreads];
    const auto token_at = [&](int i) { return first + i * kDrawThreads + static_cast<int>(threadIdx.x); };
#pragma unroll
    for (int i = 0; i < std::size(own); ++i)
      own[i] = logits.row<float>(blockIdx.x)[min(token_at(i), logits.columns - 1)];
#pragma unroll
    for (int i = 0; i < std::size(own); ++i) {
      if (token_at(i) >= logits.columns) break;
      if (!isfinite(own[i])) best = kNotFinite;
      if (row.filters() && distance_of(own[i], state.highest, row.temperature) > state.farthest_kept) continue;
      if (score_bound(row, own[i], token_at(i)) < to_beat) continue;
      best = max(best, rank_of(row.score(own[i], token_at(i)), token_at(i)));
    }
    to_beat = score_of(static_cast<unsigned long long>(__reduce_max_sync(kAllLanes, static_cast<uint32_t>(best >> 32)))
                       << 32);
  }
  best = reduce_block(best, 0ULL, Larger());
  if (threadIdx.x == 0) atomicMax(&state.best, best);
  if (!arrives_last(&state.arrivals, gridDim.y) || threadIdx.x != 0) return;
  best = atomicExch(&state.best, 0);
  delivered[blockIdx.x] = step.sampled[blockIdx.x] = best == kNotFinite ? kNonFiniteLogits : token_of(best);
}

__global__ void report(const DeviceStep step, const Matrix logits, const SamplingMemory memory) {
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
  const float logprob = raw - memory.states[blockIdx.x].raw_highest - memory.states[blockIdx.x].log_total;
  step.scores[blockIdx.x].chosen = {token, logprob};
  if (!isfinite(logprob)) (*memory.delivery)[blockIdx.x] = step.sampled[blockIdx.x] = kNonFiniteLogits;
}

// The thread of an output's first check takes all of them.
__global__ void accept_drafts(const DraftChecks args, const int32_t* sampled) {
  wait_for_last_kernel();
  const DraftCheck* checks = args.checks;
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= args.count || (i > 0 && checks[i - 1].output == checks[i].output)) return;
  const int output = checks[i].output;
  for (; i < args.count && checks[i].output == output && sampled[checks[i].sampled] == checks[i].draft; ++i) {
    ++args.output_rows[output];
    args.sampling[output].noise_key = checks[i].noise_key;
  }
}

}  // namespace

cudaError_t launch_accept_drafts(const Queue& queue, const DraftChecks& checks, const int32_t* sampled) {
  return launch(queue, accept_drafts, ceil_div(checks.count, kDrawThreads), kDrawThreads, 0, checks, sampled);
}

cudaError_t launch_sampling(const Queue& queue, const DeviceStep& step, const Matrix& logits,
                            const SamplingMemory& memory) {
  cudaError_t status = cudaSuccess;
  const auto then = [&](bool needed, auto kernel, int tokens_a_block, int threads, auto... more) {
    const dim3 blocks(step.outputs, ceil_div(logits.columns, tokens_a_block));
    if (needed && status == cudaSuccess)
      status = launch(queue, kernel, blocks, threads, 0, step, logits, memory, more...);
  };
  const int whole_row = logits.columns;
  then(step.reports, survey<true>, kSurveyWarps * kSegmentTokens, kSurveyWarps * kWarp);
  then(step.reports, summarize, whole_row, kSegmentTokens);
  then(step.penalizes, penalize, whole_row, kFilterThreads);
  then(step.penalizes || step.filters, survey<false>, kSurveyWarps * kSegmentTokens, kSurveyWarps * kWarp);
  then(step.filters, filter, whole_row, kFilterThreads);
  for (int high = 32; high > 0; high -= kCutBits)
    then(step.filters, search_together, kTokensPerSearchBlock, kFilterThreads, high);
  // Many rows fill the GPU with fewer blocks, which can skip more.
  then(true, draw, kTokensPerDrawTurn * std::clamp(step.outputs / 4, 1, 32), kDrawThreads);
  then(step.reports, report, whole_row, kDrawThreads);
  return status;
}

}  // namespace nybble::cuda
