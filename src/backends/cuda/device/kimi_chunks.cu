// Kimi delta attention with its convolution for prompts, in chunks of up to 16 tokens on bf16 tensor cores, with an
// fp32 state. Let d[i] be each key channel's decay from the chunk's start through token i. The decay has a lower bound,
// so 1 / d[i] stays in range, and a chunk needs only products of
//
//   K = k d,  Q = q d  and  W = k / d.
//
// With n and m the inverse lengths of k and q, and L the part of K W^T below its diagonal,
//
//   T = (I + diag(beta n^2) L)^-1 diag(beta n)
//   U = T (v - diag(n) K S)
//   outputs = diag(m) (Q S + (Q W^T, up to its diagonal) U)
//   S = diag(d[last]) (S + W^T U)
//
// Five warps convolve a chunk and make those three in place, a sixth solves for T in the chunk before it, and those of
// the state take the one before that. The instructions of a turn bound it.

#include "backends/cuda/device/recurrent_chunks.cuh"

namespace nybble::cuda::recurrent {
namespace {

constexpr int kRows = 16;
constexpr int kKeyWarps = kUnitKeys / kWarp;
constexpr int kThreads = (kStateWarps + kKeyWarps + 2) * kWarp;
constexpr int kStages = kFirstLag + 3;
// K and Q are held times 2 to this power, and W and the state over it, which keeps all far from the ends of the range.
constexpr float kShift = 58;
constexpr float kShifted = 0x1p58F;
static_assert(kRows * kLeastKimiDecay * kLog2E > -126);

// K takes the place of k, Q that of q, and W that of the gates.
struct Stage : ChunkStage<kRows, kUnitKeys> {
  float decays[kUnitKeys];  // d[last]
};

using PlainQueries = uint16_t[kRows][kUnitKeys + 8];
using Square = uint16_t[kRows][kRows + 8];

struct Solution {
  Square corrections;  // T
  Square scores;       // of Q W^T
  float key_factors[kRows];
  float query_factors[kRows];
};

using Turns = ChunkTurns<Stage, kStages, kThreads>;

struct Shared {
  Turns::Memory of_turns;
  PlainQueries queries[2];
  Solution solutions[2];
  float key_products[kRows][kRows];
};
static_assert(sizeof(Shared) <= kMaxSharedBytes);

// One channel of k, q and the decay.
class KeyChannel {
 public:
  NYBBLE_DEVICE KeyChannel(const RecurrentArgs& args, int slot, int head, int own)
      : own_(own),
        key_(args, slot, own),
        query_(args, slot, kUnitKeys + own),
        rate_(-kLog2E * args.constants[head]),
        bias_(rate_ * args.constants[args.of_heads.columns + head * kUnitKeys + own]) {}

  NYBBLE_DEVICE void prepare(const RecurrentArgs& args, Stage& stage, const DeltaChunk& chunk, PlainQueries& queries) {
    const auto place = [&](int row, int at) -> uint16_t& {
      return reinterpret_cast<uint16_t*>(stage.rows[row] + at)[own_];
    };
    const auto inputs_of = [&](int row) {
      return float3{decode_bf16(place(row, 0)), decode_bf16(place(row, kQueriesAt)), decode_bf16(place(row, kGatesAt))};
    };
    float log = kShift;
    const auto advance = [&](int row, const float3& inputs) {
      const float key = quick_silu(key_.advance(inputs.x));
      const float query = quick_silu(query_.advance(inputs.y));
      float sigmoid;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power_of_two(fmaf(rate_, inputs.z, bias_))));
      log = fmaf(args.least * kLog2E, sigmoid, log);
      const float decay = power_of_two(log);
      const uint32_t decayed = make_pair(key * decay, query * decay);
      const uint32_t others = make_pair(key * power_of_two(-log), query);
      place(row, 0) = decayed;
      place(row, kQueriesAt) = decayed >> 16;
      place(row, kGatesAt) = others;
      queries[row][own_] = others >> 16;
    };
    if (chunk.rows == kRows) {
      float3 inputs[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) inputs[row] = inputs_of(row);
#pragma unroll
      for (int row = 0; row < kRows; ++row) advance(row, inputs[row]);
    } else {
#pragma unroll 1
      for (int row = 0; row < chunk.rows; ++row) advance(row, inputs_of(row));
    }
    stage.decays[own_] = power_of_two(log - kShift);
    if (chunk.stored_slot < 0) return;
    key_.store(args, chunk.stored_slot);
    query_.store(args, chunk.stored_slot);
  }

 private:
  int own_;
  Channel key_;
  Channel query_;
  float rate_;  // both for the sigmoid's power of two
  float bias_;
};

// sums (16 x 16, as two tiles) += a times the transpose of b.
NYBBLE_DEVICE void multiply_squares(float4 (&sums)[2], const uint4& a, const uint4& b) {
  multiply_add(sums[0], a, b.x, b.z);
  multiply_add(sums[1], a, b.y, b.w);
}

// As one warp. Rows past the end have a beta of 0.
NYBBLE_DEVICE void solve(const RecurrentArgs& args, const Stage& stage, int rows, int head, const PlainQueries& queries,
                         float (&key_products)[kRows][kRows], Solution& solution) {
  const int lane = threadIdx.x % kWarp;
  float4 of_keys[2] = {};
  float4 scores[2] = {};
  float4 of_queries[2] = {};
#pragma unroll
  for (int step = 0; step < kKeyTiles / 2; ++step) {
    const auto square_at = [&](int at) { return load_square(stage.rows[0] + at + 32 * step, Stage::kRowBytes); };
    const uint4 written = square_at(kGatesAt);
    const uint4 plain = load_square(queries[0] + 16 * step, sizeof(queries[0]));
    multiply_squares(of_keys, square_at(0), written);
    multiply_squares(scores, square_at(kQueriesAt), written);
    multiply_squares(of_queries, plain, plain);
  }
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int i = quarter / 2 * 8 + lane / 4;
    const int j = quarter % 2 * 8 + lane % 4 * 2;
    const auto own = [&](const float4(&square)[2]) {
      const float4& four = square[quarter % 2];
      return quarter < 2 ? float2{four.x, four.y} : float2{four.z, four.w};
    };
    *reinterpret_cast<float2*>(&key_products[i][j]) = own(of_keys);
    *reinterpret_cast<uint32_t*>(&solution.scores[i][j]) =
        make_pair(j <= i ? own(scores).x : 0, j < i ? own(scores).y : 0);
    if (j == i / 2 * 2)
      solution.query_factors[i] = kQueryScale * rsqrtf((j == i ? own(of_queries).x : own(of_queries).y) + args.epsilon);
  }
  __syncwarp();

  // A lane has one token's factors, and finds that column of T.
  const int token = lane % kRows;
  const float key_factor = rsqrtf(key_products[token][token] + args.epsilon);
  const float strength = token < rows ? sigmoid(stage.of_head(token, head)) * key_factor : 0;
  float column[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < i; ++j) sum = fmaf(key_products[i][j], column[j], sum);
    column[i] = fmaf(__shfl_sync(kAllLanes, -strength * key_factor, i), sum, i == token ? strength : 0);
  }
  if (lane >= kRows) return;
  solution.key_factors[token] = key_factor;
#pragma unroll
  for (int i = 0; i < kRows; ++i) solution.corrections[i][token] = to_bf16(column[i]);
}

// All sums are [value][token].
NYBBLE_DEVICE void advance(const Matrix& output, WarpState& state, const Stage& stage, const DeltaChunk& chunk,
                           const Solution& solution) {
  float4 known[2] = {};
  float4 outputs[2] = {};
#pragma unroll
  for (int step = 0; step < kKeyTiles / 2; ++step) {
    const uint4 own = state.operand(step);
    multiply_squares(known, own, load_square(stage.rows[0] + 32 * step, Stage::kRowBytes));
    multiply_squares(outputs, own, load_square(stage.rows[0] + kQueriesAt + 32 * step, Stage::kRowBytes));
  }
  const uint4 values = stage.transposed(0, kValuesAt);
  const auto surprise = [&](int n, uint32_t low_pair, uint32_t high_pair) {
    const float2 factors = own_pair(solution.key_factors, n);
    const float2 low = unpacked(low_pair);
    const float2 high = unpacked(high_pair);
    return float4{fmaf(-factors.x, known[n].x, low.x), fmaf(-factors.y, known[n].y, low.y),
                  fmaf(-factors.x, known[n].z, high.x), fmaf(-factors.y, known[n].w, high.y)};
  };
  float4 sums[2] = {};
  multiply_squares(sums, WarpState::operand_of(surprise(0, values.x, values.y), surprise(1, values.z, values.w)),
                   load_square(solution.corrections, sizeof(solution.corrections[0])));
  const uint4 changes = WarpState::operand_of(sums[0], sums[1]);
  multiply_squares(outputs, changes, load_square(solution.scores, sizeof(solution.scores[0])));

#pragma unroll
  for (int n = 0; n < kKeyTiles; n += 2) {
    const uint4 written = load_matrices_transposed(shared_address(stage.rows[threadIdx.x % kRows]) + kGatesAt +
                                                   16 * (n + threadIdx.x % kWarp / kRows));
    multiply_add(state.tiles[n], changes, written.x, written.y);
    multiply_add(state.tiles[n + 1], changes, written.z, written.w);
  }
#pragma unroll
  for (int n = 0; n < kKeyTiles; ++n) {
    const float2 decays = own_pair(stage.decays, n);
    float4& tile = state.tiles[n];
    tile = {tile.x * decays.x, tile.y * decays.y, tile.z * decays.x, tile.w * decays.y};
  }
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int token = 8 * n + threadIdx.x % 4 * 2;
    const float2 factors = own_pair(solution.query_factors, n);
    uint16_t* to = output.row<uint16_t>(chunk.first_row + token) + blockIdx.y * kUnitValues + WarpState::first_value();
    const uint32_t even = make_pair(outputs[n].x * factors.x, outputs[n].z * factors.x);
    const uint32_t odd = make_pair(outputs[n].y * factors.y, outputs[n].w * factors.y);
    if (token < chunk.rows) {
      to[0] = even;
      to[8] = even >> 16;
    }
    if (token + 1 < chunk.rows) {
      to[output.stride] = odd;
      to[output.stride + 8] = odd >> 16;
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1) kimi_chunks(const __grid_constant__ RecurrentArgs args) {
  extern __shared__ Shared shared[];
  let_next_kernel_start();
  const int head = blockIdx.y / (kUnitKeys / kUnitValues);
  const Turns turns(args, shared->of_turns, head, head * kUnitKeys);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp < kStateWarps) {
    WarpState state(args, turns.loaded_slot(), 1 / kShifted);
    turns.take(kFirstLag + 2, [&](int index, const Stage& stage, const DeltaChunk& chunk) {
      advance(args.output, state, stage, chunk, shared->solutions[index % 2]);
      if (chunk.stored_slot >= 0) state.store(args, chunk.stored_slot, kShifted);
    });
  } else if (warp < kStateWarps + kKeyWarps) {
    KeyChannel channel(args, turns.loaded_slot(), head, threadIdx.x - kStateWarps * kWarp);
    turns.take(kFirstLag, [&](int index, Stage& stage, const DeltaChunk& chunk) {
      channel.prepare(args, stage, chunk, shared->queries[index % 2]);
    });
  } else if (warp == kStateWarps + kKeyWarps) {
    ChannelPair values(args, turns.loaded_slot(), kFirstValue / 2 + threadIdx.x % kWarp);
    turns.take(kFirstLag, [&](int, Stage& stage, const DeltaChunk& chunk) { values.convolve(args, stage, chunk); });
  } else {
    turns.take(kFirstLag + 1, [&](int index, const Stage& stage, const DeltaChunk& chunk) {
      solve(args, stage, chunk.rows, head, shared->queries[index % 2], shared->key_products,
            shared->solutions[index % 2]);
    });
  }
}

}  // namespace
}  // namespace nybble::cuda::recurrent

namespace nybble::cuda {

cudaError_t launch_kimi_chunks(const Queue& queue, const RecurrentArgs& args) {
  using namespace recurrent;
  return launch(queue, kimi_chunks, dim3(args.step.run_count, args.units), kThreads, sizeof(Shared), args);
}

}  // namespace nybble::cuda
