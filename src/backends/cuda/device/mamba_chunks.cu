// Mamba-2 with its convolution for prompts, in chunks of up to 32 tokens on bf16 tensor cores, with an fp32 state.
// With t the time steps and a the running sum of the decays' logarithms within a chunk,
//
//   output i = exp(a[i]) S C[i] + the sum over j <= i of (C[i] . B[j]) exp(a[i] - a[j]) t[j] x[j]
//   S = exp(a[last]) S + the sum over j of exp(a[last] - a[j]) t[j] x[j] B[j]^T
//
// A block takes one unit of one sequence through all its chunks. While one chunk loads, five warps convolve the one
// before it in place, a sixth sums its decays, and four multiply the one before that, each with 16 values of the state
// as the sums of tensor cores. The instructions of the convolution bound it.

#include "backends/cuda/device/recurrent.cuh"

namespace nybble::cuda::recurrent {
namespace {

constexpr int kRows = kDeltaChunkRows;
constexpr int kStateWarps = kUnitValues / 16;
constexpr int kConvWarps = kUnitChannels / 2 / kWarp;
constexpr int kThreads = (kStateWarps + kConvWarps + 1) * kWarp;
constexpr int kStages = 3;
constexpr int kKeyTiles = kUnitKeys / 8;
// A row of a stage is [B | C | x | z], and padding that puts rows on different banks.
constexpr int kQueriesAt = 2 * kUnitKeys;
constexpr int kValuesAt = 2 * kFirstValue;
constexpr int kGatesAt = 2 * kUnitChannels;
constexpr int kRowCopies = (kUnitChannels + kUnitValues) / 8;
constexpr int kRowBytes = 16 * (kRowCopies + 1);
constexpr float kLog2E = 1.4426950408889634F;
static_assert(kRows == kWarp);

// Rows past a chunk's end are zeros, with no time.
struct alignas(16) Stage {
  uint8_t rows[kRows][kRowBytes];
  float logs[kRows];  // a, to base 2
  float times[kRows];
  float lasting[kRows];  // the factor of a token's x in the next state
};

NYBBLE_DEVICE float2 unpacked(uint32_t pair) { return __bfloat1622float2(as_pair(pair)); }

// Good to more bits than bf16 has, with one special function in place of two.
NYBBLE_DEVICE float quick_silu(float x) {
  float tangent;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(x / 2));
  return fmaf(x / 2, tangent, x / 2);
}

NYBBLE_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Lane 4g + t has keys 8n + 2t and 8n + 2t + 1 of tile n, for values g (x, y) and g + 8 of the warp's.
class WarpState {
 public:
  NYBBLE_DEVICE WarpState(const RecurrentArgs& args, int slot) : args_(args) {
#pragma unroll
    for (int n = 0; n < kKeyTiles; ++n) {
      const float2 low = slot < 0 ? float2{} : *place(slot, 0, n);
      const float2 high = slot < 0 ? float2{} : *place(slot, 8, n);
      tiles_[n] = {low.x, low.y, high.x, high.y};
    }
  }

  NYBBLE_DEVICE void advance(const Stage& stage, const DeltaChunk& chunk, float skip) {
    const uint32_t rows = shared_address(stage.rows);
    // Both halves of the tokens, as operand A of [value][token].
    const auto transposed = [&](int at, int half) {
      return load_matrices_transposed(rows + (16 * half + lane_ / 16 * 8 + lane_ % 8) * kRowBytes + at +
                                      2 * first_value_ + lane_ / 8 % 2 * 16);
    };
    const uint4 values[] = {transposed(kValuesAt, 0), transposed(kValuesAt, 1)};
    float4 outputs[kRows / 8] = {};  // [value][token]
    recall(stage, values, skip, outputs);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 gates = transposed(kGatesAt, half);
      write(chunk, 16 * half, outputs[2 * half], gates.x, gates.y);
      write(chunk, 16 * half + 8, outputs[2 * half + 1], gates.z, gates.w);
    }
    update(stage, values);
    if (chunk.stored_slot < 0) return;
#pragma unroll
    for (int n = 0; n < kKeyTiles; ++n) {
      *place(chunk.stored_slot, 0, n) = {tiles_[n].x, tiles_[n].y};
      *place(chunk.stored_slot, 8, n) = {tiles_[n].z, tiles_[n].w};
    }
  }

 private:
  NYBBLE_DEVICE float2* place(int slot, int value, int n) const {
    return reinterpret_cast<float2*>(state_of(args_, slot) + (first_value_ + value + lane_ / 4) * kUnitKeys) + 4 * n +
           lane_ % 4;
  }
  // Of tokens 8n + 2t and 8n + 2t + 1.
  NYBBLE_DEVICE float2 own_pair(const float* of_tokens, int n) const {
    return reinterpret_cast<const float2*>(of_tokens)[4 * n + lane_ % 4];
  }

  // Every warp works out all of C B^T, whose sums then lie as operand B wants them.
  NYBBLE_DEVICE void recall(const Stage& stage, const uint4 (&values)[2], float skip, float4 (&outputs)[4]) const {
    float4 products[2][4] = {};  // [i / 16][j / 8]
    const uint32_t own_rows = shared_address(stage.rows) + lane_ % 16 * kRowBytes + lane_ / 16 * 16;
#pragma unroll
    for (int step = 0; step < kKeyTiles / 2; ++step) {
      const float4& low = tiles_[2 * step];
      const float4& high = tiles_[2 * step + 1];
      const uint4 state = {make_pair(low.x, low.y), make_pair(low.z, low.w), make_pair(high.x, high.y),
                           make_pair(high.z, high.w)};
      uint4 keys[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        keys[half] = load_matrices(own_rows + 16 * half * kRowBytes + 32 * step);
        const uint4 queries = load_matrices(own_rows + 16 * half * kRowBytes + kQueriesAt + 32 * step);
        multiply_add(outputs[2 * half], state, queries.x, queries.z);
        multiply_add(outputs[2 * half + 1], state, queries.y, queries.w);
#pragma unroll
        for (int other = 0; other <= half; ++other) {
          multiply_add(products[half][2 * other], queries, keys[other].x, keys[other].z);
          multiply_add(products[half][2 * other + 1], queries, keys[other].y, keys[other].w);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float2 logs = own_pair(stage.logs, n);
      const float2 kept = {power_of_two(logs.x), power_of_two(logs.y)};
      float4& sums = outputs[n];
      sums = {sums.x * kept.x, sums.y * kept.y, sums.z * kept.x, sums.w * kept.y};
      const float own_log = stage.logs[8 * n + lane_ / 4];
      // For token i = 8n + g, of two tokens j in tile m.
      const auto weights = [&](int m) -> uint32_t {
        if (m > n) return 0;
        const float4& four = products[n / 2][m];
        const float2 earlier = own_pair(stage.logs, m);
        const float2 times = own_pair(stage.times, m);
        const auto weight = [&](float product, float log, float time, int next) {
          const int apart = m < n ? 1 : lane_ / 4 - (lane_ % 4 * 2 + next);
          return apart < 0 ? 0 : fmaf(product * time, power_of_two(own_log - log), apart == 0 ? skip : 0);
        };
        return make_pair(weight(n % 2 == 0 ? four.x : four.z, earlier.x, times.x, 0),
                         weight(n % 2 == 0 ? four.y : four.w, earlier.y, times.y, 1));
      };
#pragma unroll
      for (int half = 0; half <= n / 2; ++half)
        multiply_add(sums, values[half], weights(2 * half), weights(2 * half + 1));
    }
  }

  NYBBLE_DEVICE void write(const DeltaChunk& chunk, int first, const float4& sums, uint32_t low_gates,
                           uint32_t high_gates) const {
    const int token = first + lane_ % 4 * 2;
    float* to = args_.output.row<float>(chunk.first_row + token) + blockIdx.y * kUnitValues + first_value_ + lane_ / 4;
    const float2 low = unpacked(low_gates);
    const float2 high = unpacked(high_gates);
    if (token < chunk.rows) {
      to[0] = sums.x * quick_silu(low.x);
      to[8] = sums.z * quick_silu(high.x);
    }
    if (token + 1 < chunk.rows) {
      to[args_.output.stride] = sums.y * quick_silu(low.y);
      to[args_.output.stride + 8] = sums.w * quick_silu(high.y);
    }
  }

  NYBBLE_DEVICE void update(const Stage& stage, const uint4 (&values)[2]) {
    const auto weighted = [&](uint32_t pair, int n) {
      const float2 two = unpacked(pair);
      const float2 lasting = own_pair(stage.lasting, n);
      return make_pair(two.x * lasting.x, two.y * lasting.y);
    };
    uint4 written[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4& own = values[half];
      written[half] = {weighted(own.x, 2 * half), weighted(own.y, 2 * half), weighted(own.z, 2 * half + 1),
                       weighted(own.w, 2 * half + 1)};
    }
    const float kept = power_of_two(stage.logs[kRows - 1]);
#pragma unroll
    for (int n = 0; n < kKeyTiles; ++n) {
      const uint4 keys = load_matrices_transposed(shared_address(stage.rows[lane_]) + 16 * n);
      float4& tile = tiles_[n];
      tile = {tile.x * kept, tile.y * kept, tile.z * kept, tile.w * kept};
      multiply_add(tile, written[0], keys.x, keys.y);
      multiply_add(tile, written[1], keys.z, keys.w);
    }
  }

  const RecurrentArgs& args_;
  int lane_ = threadIdx.x % kWarp;
  int first_value_ = threadIdx.x / kWarp * 16;
  float4 tiles_[kKeyTiles];
};

NYBBLE_DEVICE void convolve(const RecurrentArgs& args, Stage& stage, const DeltaChunk& chunk, int pair, Channel& even,
                            Channel& odd) {
  const auto place = [&](int row) -> uint32_t& { return reinterpret_cast<uint32_t*>(stage.rows[row])[pair]; };
  const auto advance = [&](int row) {
    const float2 two = unpacked(place(row));
    place(row) = make_pair(quick_silu(even.advance(two.x)), quick_silu(odd.advance(two.y)));
  };
  if (chunk.rows == kRows) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) advance(row);
  } else {
#pragma unroll 1
    for (int row = 0; row < chunk.rows; ++row) advance(row);
  }
  if (chunk.stored_slot < 0) return;
  even.store(args, chunk.stored_slot);
  odd.store(args, chunk.stored_slot);
}

NYBBLE_DEVICE void sum_decays(const RecurrentArgs& args, Stage& stage, const DeltaChunk& chunk, const MambaHead& head) {
  const int lane = threadIdx.x % kWarp;
  float time = 0;
  if (lane < chunk.rows)
    time = head.time_step(args, decode_bf16(args.of_heads.row<uint16_t>(chunk.first_row + lane)[head.index]));
  float log = -head.rate * kLog2E * time;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float other = __shfl_up_sync(kAllLanes, log, distance);
    if (lane >= distance) log += other;
  }
  stage.logs[lane] = log;
  stage.times[lane] = time;
  stage.lasting[lane] = time * power_of_two(__shfl_sync(kAllLanes, log, kWarp - 1) - log);
}

// All warps take the same turns. In turn c chunk c is fetched, and `work` gets chunk c - `lag` with its stage.
NYBBLE_DEVICE void take_turns(const RecurrentArgs& args, const DeltaRun& run, Stage* stages, int lag,
                              const auto& work) {
  constexpr int kRowsAtOnce = kThreads / kRowCopies;
  const int channel = threadIdx.x % kRowCopies * 8;
  const Matrix& source = channel < kUnitChannels ? args.input : args.gates;
  const size_t stride = source.stride;
  const uint16_t* column =
      source.row<uint16_t>(0) +
      (channel < kUnitChannels ? column_of(args, channel) : blockIdx.y * kUnitValues + channel - kUnitChannels);
  const auto chunk_at = [&](int index) {
    return args.step.chunks[run.first_chunk + min(max(index, 0), run.chunks - 1)];
  };
  DeltaChunk fetched = chunk_at(0);
  DeltaChunk own = fetched;
  wait_for_last_kernel();
#pragma unroll 1
  for (int turn = 0; turn < run.chunks + 2; ++turn) {
    const DeltaChunk next_fetched = chunk_at(turn + 1);
    const DeltaChunk next_own = chunk_at(turn + 1 - lag);
    if (turn < run.chunks && threadIdx.x < kRowsAtOnce * kRowCopies) {
#pragma unroll
      for (int first = 0; first < kRows; first += kRowsAtOnce) {
        const int row = first + threadIdx.x / kRowCopies;
        if (row >= kRows) break;
        copy_async(shared_address(stages[turn % kStages].rows[row]) + 2 * channel,
                   column + (fetched.first_row + min(row, fetched.rows - 1)) * stride, row < fetched.rows ? 16 : 0);
      }
    }
    commit_copies();
    if (turn >= lag && turn - lag < run.chunks) work(stages[(turn - lag) % kStages], own);
    fetched = next_fetched;
    own = next_own;
    wait_for_copies<0>();
    // The warps reach it in different loops.
    asm volatile("barrier.sync 0;" ::: "memory");
  }
}

__global__ void __launch_bounds__(kThreads, 1) mamba_chunks(const __grid_constant__ RecurrentArgs args) {
  extern __shared__ Stage stages[];
  let_next_kernel_start();
  const DeltaRun run = args.step.runs[blockIdx.x];
  const int loaded = args.step.loaded_slots[args.step.chunks[run.first_chunk].sequence];
  const MambaHead head(args);
  const int warp = threadIdx.x / kWarp;
  if (warp < kStateWarps) {
    WarpState state(args, loaded);
    take_turns(args, run, stages, 2,
               [&](Stage& stage, const DeltaChunk& chunk) { state.advance(stage, chunk, head.skip); });
  } else if (warp < kStateWarps + kConvWarps) {
    const int pair = threadIdx.x - kStateWarps * kWarp;
    Channel even(args, loaded, 2 * pair);
    Channel odd(args, loaded, 2 * pair + 1);
    take_turns(args, run, stages, 1,
               [&](Stage& stage, const DeltaChunk& chunk) { convolve(args, stage, chunk, pair, even, odd); });
  } else {
    take_turns(args, run, stages, 1,
               [&](Stage& stage, const DeltaChunk& chunk) { sum_decays(args, stage, chunk, head); });
  }
}

}  // namespace
}  // namespace nybble::cuda::recurrent

namespace nybble::cuda {

cudaError_t launch_mamba_chunks(const Queue& queue, const RecurrentArgs& args) {
  using namespace recurrent;
  return launch(queue, mamba_chunks, dim3(args.step.run_count, args.units), kThreads, kStages * sizeof(Stage), args);
}

}  // namespace nybble::cuda
