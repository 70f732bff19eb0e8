#pragma once

// The input of the GEMV (gemv.cuh). It brings a single token to shared memory, through the prologue if there is one, as
// a swizzled row of bf16 for each tile.

#include "backends/cuda/device/gemm_io.cuh"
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

  NYBBLE_DEVICE GemvInput(const Args& args, uint8_t* shared, int warp) : args_(args), shared_(shared), warp_(warp) {
    const float* gains = args.prologue.constants.gains;
    for_own_chunks([&](int turn, int first) {
      if (gains != nullptr && first < args.prologue.input.columns) gains_[turn] = load_floats(gains + first);
    });
  }

  // Once the last kernel has ended.
  NYBBLE_DEVICE void load(int row) {
    const Matrix& input = args_.prologue.input;
#pragma unroll 1
    for (int chunk = threadIdx.x; !args_.prepares && chunk < args_.chunks; chunk += kGemvThreads)
      copy_async(shared_address(shared_) + input_chunk_at(chunk), input.row<uint16_t>(row) + chunk * kChunk);
    commit_copies();
    for_own_chunks([&](int turn, int first) { pending_[turn] = PendingChunk(input, row, first); });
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
  Chunk gains_[kTurns] = {{{1, 1, 1, 1, 1, 1, 1, 1}}, {{1, 1, 1, 1, 1, 1, 1, 1}}};
  PendingChunk pending_[kTurns];
  Chunk values_[kTurns];
};

}  // namespace nybble::cuda
