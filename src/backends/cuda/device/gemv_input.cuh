#pragma once

// The input of the GEMV (gemv.cuh). It brings a single token to shared memory, through the prologue if there is one, as
// a swizzled row of bf16 for each tile.

#include "backends/cuda/device/gemm_io.cuh"
#include "backends/cuda/device/hopper.cuh"
#include "backends/cuda/device/input_chunks.cuh"

namespace nybble::cuda {

inline constexpr int kGemvWarps = 16;
inline constexpr int kGemvThreads = kGemvWarps * kWarp;

NYBBLE_DEVICE uint32_t input_chunk_at(int chunk) { return swizzled<kTokenBytes>(chunk / 8, chunk % 8); }

// The whole block takes each step. They are apart so that small loads can go ahead of the weights, behind which they
// would wait for microseconds.
class GemvInput {
 public:
  struct Args {
    Prologue prologue;  // whose input is set in any case
    bool prepares;
    int chunks;  // up to the end of the last tile
  };

  NYBBLE_DEVICE GemvInput(const Args& args, uint8_t* shared, int warp, int row)
      : args_(args), shared_(shared), warp_(warp), row_(row) {
    const float* gains = args.prologue.constants.gains;
    for_own_chunks([&](int turn, int first) {
      if (gains != nullptr && first < args.prologue.input.columns) gains_[turn] = load_floats(gains + first);
    });
  }

  // Once the last kernel has ended.
  NYBBLE_DEVICE void load() {
    const Matrix& input = args_.prologue.input;
#pragma unroll 1
    for (int chunk = threadIdx.x; !args_.prepares && chunk < args_.chunks; chunk += kGemvThreads)
      copy_async(shared_address(shared_) + input_chunk_at(chunk), input.row<uint16_t>(row_) + chunk * kChunk);
    commit_copies();
    for_own_chunks([&](int turn, int first) { pending_[turn] = PendingChunk(input, row_, first); });
  }

  // Returns the token's scale, which is applied to the sums.
  NYBBLE_DEVICE float finish() {
    const Prologue& prologue = args_.prologue;
    for_own_chunks([&](int turn, int) { values_[turn] = pending_[turn].values(prologue.input); });
    const float factor = prologue.normalizes ? inverse_norm() : 1;
    uint32_t largest = 0;
    for_own_chunks([&](int turn, int) {
      Chunk& chunk = values_[turn];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk.values[i] = chunk.values[i] * factor * gains_[turn].values[i];
      if (prologue.sylvester > 1) multiply_by_sylvester(prologue, chunk);
      if (prologue.scales_tokens) largest = max(largest, largest_bits(chunk));
    });
    const float step =
        prologue.scales_tokens ? byte_step(prologue, largest_in_block(largest)) : prologue.rounding.stored_scale;
    for_own_chunks([&](int turn, int first) {
      Chunk& chunk = values_[turn];
      if (prologue.rounds_to_mx) round_to_mx(prologue, chunk);
      if (prologue.rounds_to_nvfp4) round_to_nvfp4(prologue, chunk);
      if (prologue.rounds_to_bytes) round_to_bytes_in_bf16(prologue, step, chunk);
      if (first / kChunk < args_.chunks)
        *reinterpret_cast<uint4*>(shared_ + input_chunk_at(first / kChunk)) = narrowed(chunk);
    });
    wait_for_copies<0>();
    __syncthreads();
    return prologue.scales_tokens ? step : 1;
  }

 private:
  static constexpr int kTurns = kMaxFusedInputs / (kGemvThreads * kChunk);

  // Whole warps take part, since they shuffle.
  NYBBLE_DEVICE void for_own_chunks(const auto& action) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (!args_.prepares || turn * kGemvThreads + warp_ * kWarp >= args_.chunks) return;
      action(turn, (turn * kGemvThreads + static_cast<int>(threadIdx.x)) * kChunk);
    }
  }

  static NYBBLE_DEVICE uint32_t largest_in_block(uint32_t own) {
    __shared__ uint32_t of_warps[kGemvWarps];
    own = __reduce_max_sync(kAllLanes, own);
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = own;
    __syncthreads();
    return __reduce_max_sync(kAllLanes, of_warps[threadIdx.x % kGemvWarps]);
  }

  // Adds in the order of the prologue kernel, whose warps are these warps' turns.
  NYBBLE_DEVICE float inverse_norm() const {
    __shared__ float4 of_turns[kTurns * kGemvWarps / 4];
    float squares[kTurns] = {};
    for_own_chunks([&](int turn, int) { squares[turn] = reduce_lanes(add_squares(values_[turn], 0), kWarp, Add()); });
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (threadIdx.x % kWarp == 0) reinterpret_cast<float*>(of_turns)[turn * kGemvWarps + warp_] = squares[turn];
    }
    __syncthreads();
    const float4 four = of_turns[threadIdx.x % std::size(of_turns)];
    return inverse_root_mean(args_.prologue,
                             reduce_lanes((four.x + four.y) + (four.z + four.w), std::size(of_turns), Add()));
  }

  const Args& args_;
  uint8_t* shared_;
  int warp_;
  int row_;
  Chunk gains_[kTurns] = {{{1, 1, 1, 1, 1, 1, 1, 1}}, {{1, 1, 1, 1, 1, 1, 1, 1}}};
  PendingChunk pending_[kTurns];
  Chunk values_[kTurns];
};

// The same for an input that is ready in bf16, or needs only a norm. Every instruction after the wait delays the whole
// step, so addresses are ready before it, and the norm's factor goes to the sums, which saves a barrier.
class LeanInput {
 public:
  static bool takes(const GemvInput::Args& args) {
    const Prologue& prologue = args.prologue;
    return !args.prepares ||
           (prologue.normalizes && prologue.constants.gains != nullptr && !prologue.rounds && prologue.sylvester == 1 &&
            prologue.input.type == Element::kF32 && prologue.input.columns == args.chunks * kChunk);
  }

  NYBBLE_DEVICE LeanInput(const GemvInput::Args& args, uint8_t* shared, int /*warp*/, int row)
      : args_(args),
        to_(shared_address(shared) + input_chunk_at(threadIdx.x)),
        from_(args.prepares ? reinterpret_cast<const uint4*>(args.prologue.input.row<float>(row) + threadIdx.x * kChunk)
                            : reinterpret_cast<const uint4*>(args.prologue.input.row<uint16_t>(row)) + threadIdx.x) {
    asm volatile("" : "+r"(to_), "+l"(from_));
    for_own_chunks([&](int turn) {
      gains_[turn] = load_floats(args.prologue.constants.gains + (turn * kGemvThreads + threadIdx.x) * kChunk);
    });
  }

  NYBBLE_DEVICE void load() {
    for_own_chunks([&](int turn) {
      values_[turn] = load_floats(reinterpret_cast<const float*>(from_) + turn * kGemvThreads * kChunk);
    });
    if (args_.prepares) return;
#pragma unroll 1
    for (int before = 0; before + threadIdx.x < args_.chunks; before += kGemvThreads)
      copy_async(to_ + before * sizeof(uint4), from_ + before);
  }

  NYBBLE_DEVICE float finish() {
    __shared__ float4 of_warps[kGemvWarps / 4];
    float squares = 0;
    for_own_chunks([&](int turn) {
      Chunk& chunk = values_[turn];
      squares = add_squares(chunk, squares);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk.values[i] *= gains_[turn].values[i];
      store_shared(to_ + turn * kGemvThreads * sizeof(uint4), narrowed(chunk));
    });
    if (args_.prepares) {
      squares = reduce_lanes(squares, kWarp, Add());
      if (threadIdx.x % kWarp == 0) reinterpret_cast<float*>(of_warps)[threadIdx.x / kWarp] = squares;
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    if (!args_.prepares) return 1;
    float4 four = of_warps[0];
#pragma unroll
    for (int i = 1; i < std::size(of_warps); ++i) four += of_warps[i];
    return inverse_root_mean(args_.prologue, (four.x + four.y) + (four.z + four.w));
  }

 private:
  static constexpr int kTurns = kMaxFusedInputs / (kGemvThreads * kChunk);

  NYBBLE_DEVICE void for_own_chunks(const auto& action) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (args_.prepares && turn * kGemvThreads + threadIdx.x < args_.chunks) action(turn);
    }
  }

  const GemvInput::Args& args_;
  uint32_t to_;
  const uint4* from_;
  Chunk gains_[kTurns] = {};
  Chunk values_[kTurns] = {};
};

}  // namespace nybble::cuda
