#pragma once

// What the kernels for prompts of Mamba-2 and Kimi delta attention share. A block takes one unit of one sequence
// through all its chunks. Its warps have roles, and in each turn each role works on another chunk in shared memory.
// The first four keep the state, 16 values each, as the sums of tensor cores.

#include "backends/cuda/device/recurrent.cuh"

namespace nybble::cuda::recurrent {

inline constexpr int kStateWarps = kUnitValues / 16;
inline constexpr int kKeyTiles = kUnitKeys / 8;
inline constexpr float kLog2E = 1.4426950408889634F;
// In bytes of a stage's row, which starts with the key.
inline constexpr int kQueriesAt = 2 * kUnitKeys;
inline constexpr int kValuesAt = 2 * kFirstValue;
inline constexpr int kGatesAt = 2 * kUnitChannels;
inline constexpr int kFirstLag = 2;  // turns from a chunk's fetch to its first use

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

// Of tokens or keys 8n + 2t and 8n + 2t + 1, for lane 4g + t.
NYBBLE_DEVICE float2 own_pair(const float* values, int n) {
  return reinterpret_cast<const float2*>(values)[4 * n + threadIdx.x % 4];
}

// Operand A from 16 rows of 16 values. As operand B it is (x, z) for the first eight rows, and (y, w) for the others.
NYBBLE_DEVICE uint4 load_square(const void* first, int row_bytes) {
  return load_matrices(shared_address(first) + threadIdx.x % 16 * row_bytes + threadIdx.x % kWarp / 16 * 16);
}

// The inputs of a chunk, in bf16. Rows past its end are zeros.
template <int kOwnRows, int kGates>
struct alignas(16) ChunkStage {
  static constexpr int kRows = kOwnRows;
  static constexpr int kRowCopies = (kUnitChannels + kGates) / 8;
  // The padding puts rows on different banks, and holds the input of the head beside that of its neighbour.
  static constexpr int kRowBytes = 16 * (kRowCopies + 1);

  NYBBLE_DEVICE float of_head(int row, int head) const {
    return decode_bf16(reinterpret_cast<const uint16_t*>(rows[row] + 16 * kRowCopies)[head % 2]);
  }

  // For a warp of the state: 16 tokens of its values or its gates, as operand A of [value][token].
  NYBBLE_DEVICE uint4 transposed(int first_row, int at) const {
    const int lane = threadIdx.x % kWarp;
    return load_matrices_transposed(shared_address(rows[first_row + lane / 16 * 8 + lane % 8]) + at +
                                    threadIdx.x / kWarp * 32 + lane / 8 % 2 * 16);
  }

  uint8_t rows[kRows][kRowBytes];
};

// Lane 4g + t has keys 8n + 2t and 8n + 2t + 1 of tile n, for values g (x, y) and g + 8 of the warp's.
struct WarpState {
  // It holds the state times `factor`.
  NYBBLE_DEVICE WarpState(const RecurrentArgs& args, int slot, float factor) {
#pragma unroll
    for (int n = 0; n < kKeyTiles; ++n) {
      const float2 low = slot < 0 ? float2{} : *place(args, slot, 0, n);
      const float2 high = slot < 0 ? float2{} : *place(args, slot, 8, n);
      tiles[n] = {low.x * factor, low.y * factor, high.x * factor, high.y * factor};
    }
  }

  NYBBLE_DEVICE void store(const RecurrentArgs& args, int slot, float factor) const {
#pragma unroll
    for (int n = 0; n < kKeyTiles; ++n) {
      *place(args, slot, 0, n) = {tiles[n].x * factor, tiles[n].y * factor};
      *place(args, slot, 8, n) = {tiles[n].z * factor, tiles[n].w * factor};
    }
  }

  // Of 16 keys.
  NYBBLE_DEVICE uint4 operand(int step) const { return operand_of(tiles[2 * step], tiles[2 * step + 1]); }

  // Two tiles of sums as operand A.
  static NYBBLE_DEVICE uint4 operand_of(const float4& low, const float4& high) {
    return {make_pair(low.x, low.y), make_pair(low.z, low.w), make_pair(high.x, high.y), make_pair(high.z, high.w)};
  }
  static NYBBLE_DEVICE int first_value() { return threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4; }
  static NYBBLE_DEVICE float2* place(const RecurrentArgs& args, int slot, int value, int n) {
    return reinterpret_cast<float2*>(state_of(args, slot) + (first_value() + value) * kUnitKeys) + 4 * n +
           threadIdx.x % 4;
  }

  float4 tiles[kKeyTiles];
};

// Two neighbouring channels of the convolution, which work in place.
class ChannelPair {
 public:
  NYBBLE_DEVICE ChannelPair(const RecurrentArgs& args, int slot, int pair)
      : pair_(pair), even_(args, slot, 2 * pair), odd_(args, slot, 2 * pair + 1) {}

  template <typename Stage>
  NYBBLE_DEVICE void convolve(const RecurrentArgs& args, Stage& stage, const DeltaChunk& chunk) {
    const auto place = [&](int row) -> uint32_t& { return reinterpret_cast<uint32_t*>(stage.rows[row])[pair_]; };
    const auto advance = [&](uint32_t inputs) {
      const float2 two = unpacked(inputs);
      return make_pair(quick_silu(even_.advance(two.x)), quick_silu(odd_.advance(two.y)));
    };
    if (chunk.rows == Stage::kRows) {
      uint32_t inputs[Stage::kRows];
#pragma unroll
      for (int row = 0; row < Stage::kRows; ++row) inputs[row] = place(row);
#pragma unroll
      for (int row = 0; row < Stage::kRows; ++row) place(row) = advance(inputs[row]);
    } else {
#pragma unroll 1
      for (int row = 0; row < chunk.rows; ++row) place(row) = advance(place(row));
    }
    if (chunk.stored_slot < 0) return;
    even_.store(args, chunk.stored_slot);
    odd_.store(args, chunk.stored_slot);
  }

 private:
  int pair_;
  Channel even_;
  Channel odd_;
};

// The turns that all kThreads threads of a block take together. A stage with fewer rows than the step's chunks takes
// those in parts, of which the later may be empty.
template <typename Stage, int kStages, int kThreads>
class ChunkTurns {
 public:
  static constexpr int kListed = 8;
  struct Memory {
    Stage stages[kStages];
    // These are fetched too. A plain load would wait behind the copies before it.
    DeltaChunk chunks[kListed];
  };

  NYBBLE_DEVICE ChunkTurns(const RecurrentArgs& args, Memory& memory, int head, int first_gate)
      : args_(args), run_(args.step.runs[blockIdx.x]), memory_(memory), head_(head), first_gate_(first_gate) {
    static_assert(kStages + kFirstLag <= kListed);
    if (threadIdx.x < kFirstLag) listed(threadIdx.x) = whole(threadIdx.x);
    __syncthreads();
  }

  NYBBLE_DEVICE int loaded_slot() const { return args_.step.loaded_slots[whole(0).sequence]; }

  // In turn c chunk c is fetched, and `work` gets chunk c - `lag`: its number, its stage and its rows.
  NYBBLE_DEVICE void take(int lag, const auto& work) const {
    const int channel = threadIdx.x % Stage::kRowCopies * 8;
    const Matrix& source = channel < kUnitChannels ? args_.input : args_.gates;
    const size_t stride = source.stride;
    const uint16_t* column =
        source.row<uint16_t>(0) +
        (channel < kUnitChannels ? column_of(args_, channel) : first_gate_ + channel - kUnitChannels);
    const int count = run_.chunks * kParts;
    wait_for_last_kernel();
#pragma unroll 1
    for (int turn = 0; turn < count + kStages - 1; ++turn) {
      if (turn < count) fetch(memory_.stages[turn % kStages], part_at(turn), column, stride);
      if (threadIdx.x == kThreads - 1) copy_async(shared_address(&listed(turn + kFirstLag)), &whole(turn + kFirstLag));
      commit_copies();
      if (const int index = turn - lag; index >= 0 && index < count)
        work(index, memory_.stages[index % kStages], part_at(index));
      wait_for_copies<kFirstLag - 1>();
      // The warps reach it in different loops.
      asm volatile("barrier.sync 0;" ::: "memory");
    }
    wait_for_copies<0>();
  }

 private:
  static constexpr int kParts = kDeltaChunkRows / Stage::kRows;

  NYBBLE_DEVICE const DeltaChunk& whole(int index) const {
    return args_.step.chunks[run_.first_chunk + min(index / kParts, run_.chunks - 1)];
  }
  NYBBLE_DEVICE DeltaChunk& listed(unsigned index) const { return memory_.chunks[index % kListed]; }

  // An empty part has a first row that exists.
  NYBBLE_DEVICE DeltaChunk part_at(int index) const {
    const DeltaChunk chunk = listed(index);
    const int before = index % kParts * Stage::kRows;
    return {chunk.first_row + min(before, chunk.rows - 1), min(max(chunk.rows - before, 0), Stage::kRows),
            index % kParts == kParts - 1 ? chunk.stored_slot : -1};
  }

  NYBBLE_DEVICE void fetch(Stage& stage, const DeltaChunk& chunk, const uint16_t* column, size_t stride) const {
    constexpr int kRowsAtOnce = kThreads / Stage::kRowCopies;
    const auto source_of = [&](int row) { return chunk.first_row + (row < chunk.rows ? row : 0); };
#pragma unroll
    for (int first = 0; first < Stage::kRows; first += kRowsAtOnce) {
      if (const int row = first + threadIdx.x / Stage::kRowCopies; row < min(first + kRowsAtOnce, Stage::kRows)) {
        copy_async(shared_address(stage.rows[row]) + threadIdx.x % Stage::kRowCopies * 16,
                   column + source_of(row) * stride, row < chunk.rows ? 16 : 0);
      }
    }
    if (const int row = kThreads - 1 - threadIdx.x; row < Stage::kRows) {
      copy_word_async(shared_address(stage.rows[row]) + 16 * Stage::kRowCopies,
                      args_.of_heads.row<uint16_t>(source_of(row)) + head_ / 2 * 2);
    }
  }

  const RecurrentArgs& args_;
  DeltaRun run_;
  Memory& memory_;
  int head_;
  int first_gate_;
};

}  // namespace nybble::cuda::recurrent
