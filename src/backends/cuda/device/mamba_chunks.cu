// Mamba-2 with its convolution for prompts, in chunks of up to 32 tokens on bf16 tensor cores, with an fp32 state.
// With t the time steps and a the running sum of the decays' logarithms within a chunk,
//
//   output i = exp(a[i]) S C[i] + the sum over j <= i of (C[i] . B[j]) exp(a[i] - a[j]) t[j] x[j]
//   S = exp(a[last]) S + the sum over j of exp(a[last] - a[j]) t[j] x[j] B[j]^T
//
// Five warps convolve a chunk in place and a sixth sums its decays, while those of the state multiply the chunk before
// it. The instructions of a turn bound it.

#include "backends/cuda/device/recurrent_chunks.cuh"

namespace nybble::cuda::recurrent {
namespace {

constexpr int kRows = kDeltaChunkRows;
constexpr int kConvWarps = kUnitChannels / 2 / kWarp;
constexpr int kThreads = (kStateWarps + kConvWarps + 1) * kWarp;
constexpr int kStages = kFirstLag + 2;
static_assert(kRows == kWarp);

using Stage = ChunkStage<kRows, kUnitValues>;

// Rows past a chunk's end take no time.
struct Decays {
  float logs[kRows];  // a, to base 2
  float times[kRows];
  float lasting[kRows];  // the factor of a token's x in the next state
};

using Turns = ChunkTurns<Stage, kStages, kThreads>;

struct Shared {
  Turns::Memory of_turns;
  Decays decays[2];
};
static_assert(sizeof(Shared) <= kMaxSharedBytes);

NYBBLE_DEVICE void sum_decays(const RecurrentArgs& args, const Stage& stage, int rows, const MambaHead& head,
                              Decays& decays) {
  const int lane = threadIdx.x % kWarp;
  const float time = lane < rows ? head.time_step(args, stage.of_head(lane, head.index)) : 0;
  float log = -head.rate * kLog2E * time;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float other = __shfl_up_sync(kAllLanes, log, distance);
    if (lane >= distance) log += other;
  }
  decays.logs[lane] = log;
  decays.times[lane] = time;
  decays.lasting[lane] = time * power_of_two(__shfl_sync(kAllLanes, log, kWarp - 1) - log);
}

// The outputs are [value][token]. Every warp works out all of C B^T, whose sums then lie as operand B wants them.
NYBBLE_DEVICE void recall(const WarpState& state, const Stage& stage, const Decays& decays, const uint4 (&values)[2],
                          float skip, float4 (&outputs)[4]) {
  const int lane = threadIdx.x % kWarp;
  float4 products[2][4] = {};  // [i / 16][j / 8]
#pragma unroll
  for (int step = 0; step < kKeyTiles / 2; ++step) {
    const uint4 known = state.operand(step);
    uint4 keys[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      keys[half] = load_square(stage.rows[16 * half] + 32 * step, Stage::kRowBytes);
      const uint4 queries = load_square(stage.rows[16 * half] + kQueriesAt + 32 * step, Stage::kRowBytes);
      multiply_add(outputs[2 * half], known, queries.x, queries.z);
      multiply_add(outputs[2 * half + 1], known, queries.y, queries.w);
#pragma unroll
      for (int other = 0; other <= half; ++other) {
        multiply_add(products[half][2 * other], queries, keys[other].x, keys[other].z);
        multiply_add(products[half][2 * other + 1], queries, keys[other].y, keys[other].w);
      }
    }
  }
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const float2 logs = own_pair(decays.logs, n);
    const float2 kept = {power_of_two(logs.x), power_of_two(logs.y)};
    float4& sums = outputs[n];
    sums = {sums.x * kept.x, sums.y * kept.y, sums.z * kept.x, sums.w * kept.y};
    const float own_log = decays.logs[8 * n + lane / 4];
    // For token i = 8n + g, of two tokens j in tile m.
    const auto weights = [&](int m) -> uint32_t {
      if (m > n) return 0;
      const float4& four = products[n / 2][m];
      const float2 earlier = own_pair(decays.logs, m);
      const float2 times = own_pair(decays.times, m);
      const auto weight = [&](float product, float log, float time, int next) {
        const int apart = m < n ? 1 : lane / 4 - (lane % 4 * 2 + next);
        const float own = fmaf(product * time, power_of_two(own_log - log), apart == 0 ? skip : 0);
        return apart < 0 ? 0 : own;
      };
      return make_pair(weight(n % 2 == 0 ? four.x : four.z, earlier.x, times.x, 0),
                       weight(n % 2 == 0 ? four.y : four.w, earlier.y, times.y, 1));
    };
#pragma unroll
    for (int half = 0; half <= n / 2; ++half)
      multiply_add(sums, values[half], weights(2 * half), weights(2 * half + 1));
  }
}

NYBBLE_DEVICE void write(const Matrix& output, const DeltaChunk& chunk, int first, const float4& sums,
                         uint32_t low_gates, uint32_t high_gates) {
  const int token = first + threadIdx.x % 4 * 2;
  float* to = output.row<float>(chunk.first_row + token) + blockIdx.y * kUnitValues + WarpState::first_value();
  const float2 low = unpacked(low_gates);
  const float2 high = unpacked(high_gates);
  const float4 gated = {sums.x * quick_silu(low.x), sums.y * quick_silu(low.y), sums.z * quick_silu(high.x),
                        sums.w * quick_silu(high.y)};
  if (token < chunk.rows) {
    to[0] = gated.x;
    to[8] = gated.z;
  }
  if (token + 1 < chunk.rows) {
    to[output.stride] = gated.y;
    to[output.stride + 8] = gated.w;
  }
}

NYBBLE_DEVICE void update(WarpState& state, const Stage& stage, const Decays& decays, const uint4 (&values)[2]) {
  const auto weighted = [&](uint32_t pair, int n) {
    const float2 two = unpacked(pair);
    const float2 lasting = own_pair(decays.lasting, n);
    return make_pair(two.x * lasting.x, two.y * lasting.y);
  };
  uint4 written[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4& own = values[half];
    written[half] = {weighted(own.x, 2 * half), weighted(own.y, 2 * half), weighted(own.z, 2 * half + 1),
                     weighted(own.w, 2 * half + 1)};
  }
  const float kept = power_of_two(decays.logs[kRows - 1]);
#pragma unroll
  for (int n = 0; n < kKeyTiles; ++n) {
    const uint4 keys = load_matrices_transposed(shared_address(stage.rows[threadIdx.x % kWarp]) + 16 * n);
    float4& tile = state.tiles[n];
    tile = {tile.x * kept, tile.y * kept, tile.z * kept, tile.w * kept};
    multiply_add(tile, written[0], keys.x, keys.y);
    multiply_add(tile, written[1], keys.z, keys.w);
  }
}

__global__ void __launch_bounds__(kThreads, 1) mamba_chunks(const __grid_constant__ RecurrentArgs args) {
  extern __shared__ Shared shared[];
  let_next_kernel_start();
  const MambaHead head(args);
  const Turns turns(args, shared->of_turns, head.index, blockIdx.y * kUnitValues);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp < kStateWarps) {
    WarpState state(args, turns.loaded_slot(), 1);
    turns.take(kFirstLag + 1, [&](int index, const Stage& stage, const DeltaChunk& chunk) {
      const uint4 values[] = {stage.transposed(0, kValuesAt), stage.transposed(16, kValuesAt)};
      float4 outputs[kRows / 8] = {};
      recall(state, stage, shared->decays[index % 2], values, head.skip, outputs);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 gates = stage.transposed(16 * half, kGatesAt);
        write(args.output, chunk, 16 * half, outputs[2 * half], gates.x, gates.y);
        write(args.output, chunk, 16 * half + 8, outputs[2 * half + 1], gates.z, gates.w);
      }
      update(state, stage, shared->decays[index % 2], values);
      if (chunk.stored_slot >= 0) state.store(args, chunk.stored_slot, 1);
    });
  } else if (warp < kStateWarps + kConvWarps) {
    ChannelPair channels(args, turns.loaded_slot(), threadIdx.x - kStateWarps * kWarp);
    turns.take(kFirstLag, [&](int, Stage& stage, const DeltaChunk& chunk) { channels.convolve(args, stage, chunk); });
  } else {
    turns.take(kFirstLag, [&](int index, const Stage& stage, const DeltaChunk& chunk) {
      sum_decays(args, stage, chunk.rows, head, shared->decays[index % 2]);
    });
  }
}

}  // namespace
}  // namespace nybble::cuda::recurrent

namespace nybble::cuda {

cudaError_t launch_mamba_chunks(const Queue& queue, const RecurrentArgs& args) {
  using namespace recurrent;
  return launch(queue, mamba_chunks, dim3(args.step.run_count, args.units), kThreads, sizeof(Shared), args);
}

}  // namespace nybble::cuda
