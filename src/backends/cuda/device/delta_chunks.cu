// A gated delta net for prompts: the chunked delta rule, on bf16 tensor cores with an fp32 state.
//
// Take a chunk's q, k and v as the rows of Q, K and V, and let d(i, j) be the decay from after token j through token i.
// With the state S before the chunk, the corrections that its tokens write are U = T (V - kept K S), where
// T = (I + beta d K K^T, below the diagonal)^-1 beta. The outputs are kept Q S + P U, where P = d Q K^T up to the
// diagonal, and the next state is kept(last) S + K^T lasting U. DeltaRecord says what `kept` and `lasting` are.
//
// T and P do not depend on S, so one kernel prepares all chunks at once. A second carries the state through them, and a
// third norms the outputs. Memory bounds the first and the last. The second is a serial chain, so the warps that carry
// the state do nothing else: each hands S and U to a partner, which makes the outputs and fetches the coming chunks.

#include "backends/cuda/device/delta_prepare.cuh"

namespace nybble::cuda::delta {
namespace {

// The columns of S do not depend on each other, so a head is shared among blocks, to occupy more multiprocessors.
constexpr int kScanWarps = 4;  // that carry the state, and as many make outputs
constexpr int kScanThreads = kScanWarps * kWarp;
constexpr int kScanValueBytes = kScanWarps * kWarpValues * 2;
constexpr int kScanStages = 3;

// The size of a record keeps eight of them on different banks.
struct ScanStage {
  uint8_t queries[kTileBytes];
  uint8_t keys[kTileBytes];
  uint8_t values[kDeltaChunkRows * kScanValueBytes];
  DeltaRecord records[kDeltaChunkRows];
  DeltaChunk chunk;
  uint8_t padding[112];
};
static_assert(sizeof(ScanStage) % 128 == 0 && sizeof(DeltaRecord) % 32 == 16);

// A thread's part in copying a tile of `mixed`. Every instruction of it lengthens the chain, so the offsets are worked
// out once. Rows past the chunk's end become zeros, which change nothing.
template <int kRowBytes>
class TileFetcher {
 public:
  NYBBLE_DEVICE TileFetcher(const Matrix& mixed, int column)
      : from_(2 * (own_row() * mixed.stride + column) + threadIdx.x % kPieces * 16),
        to_(swizzled<kRowBytes>(own_row(), threadIdx.x % kPieces)) {}

  // `chunk` is the start of its first row.
  NYBBLE_DEVICE void operator()(uint32_t tile, const uint8_t* chunk, uint32_t row_bytes, int rows) const {
#pragma unroll
    for (int first = 0; first < kDeltaChunkRows; first += kRowsAtOnce)
      copy_async_if(first + own_row() < rows, tile + to_ + first * kRowBytes, chunk + (from_ + first * row_bytes));
  }

 private:
  static constexpr int kPieces = kRowBytes / 16;
  static constexpr int kRowsAtOnce = kScanThreads / kPieces;
  static_assert(kRowsAtOnce % 8 == 0);  // after which the swizzle repeats

  static NYBBLE_DEVICE int own_row() { return threadIdx.x / kPieces; }

  uint32_t from_;
  uint32_t to_;
};

NYBBLE_DEVICE void fetch_records(uint32_t to, const DeltaRecord* records, int rows) {
  constexpr int kPieces = sizeof(DeltaRecord) / 16;
#pragma unroll
  for (int first = 0; first < kDeltaChunkRows * kPieces; first += kScanThreads) {
    const int piece = first + threadIdx.x;
    if (first + kScanThreads <= kDeltaChunkRows * kPieces || piece < kDeltaChunkRows * kPieces)
      copy_async_if(piece < rows * kPieces, to + 16 * piece, reinterpret_cast<const uint4*>(records) + piece);
  }
}

NYBBLE_DEVICE uint4 as_operand(const float4& left, const float4& right) {
  return {make_pair(left.x, left.y), make_pair(left.z, left.w), make_pair(right.x, right.y),
          make_pair(right.z, right.w)};
}

// Each column by its own factor.
NYBBLE_DEVICE float4 scaled(const float4& tile, float first, float second) {
  return {tile.x * first, tile.y * second, tile.z * first, tile.w * second};
}

// What a warp hands to its partner, in bf16 and transposed, as operands A: [16 keys or tokens][lane].
struct Handover {
  uint4 state[kStateTiles / 2][kWarp];
  uint4 corrections[2][kWarp];
};

// For both kinds of warp, which come to it at different places in the code.
NYBBLE_DEVICE void meet_block() { asm volatile("barrier.sync 1, %0;" ::"n"(2 * kScanThreads) : "memory"); }

NYBBLE_DEVICE int next_stage(int place) { return place + 1 == kScanStages ? 0 : place + 1; }

NYBBLE_DEVICE uint4 state_operand(const WarpState& state, int step) {
  return as_operand(state.tiles[2 * step], state.tiles[2 * step + 1]);
}

// U for the warp's 16 values. All is transposed here, so that the warp's own sums are always operand A.
NYBBLE_DEVICE void find_corrections(const WarpState& state, const ScanStage& stage, int warp, int lane,
                                    float4 (&corrections)[4]) {
  const auto row_of = [&](int half) { return 16 * half + row_by_pairs(lane); };
  float4 recalled[4] = {};
#pragma unroll
  for (int step = 0; step < kStateTiles / 2; ++step) {
    const uint4 a = state_operand(state, step);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t at = swizzled<kTileRowBytes>(row_of(half), 2 * step + piece_by_pairs(lane));
      multiply_add_both(&recalled[2 * half], a, load_matrices(shared_address(stage.keys) + at));
    }
  }

  const DeltaRecord* own = stage.records + lane % 4 * 2;
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    const uint4 v = load_matrices_transposed(shared_address(stage.values) +
                                             swizzled<kScanValueBytes>(row_of(step), 2 * warp + piece_by_pairs(lane)));
    const auto missing = [&](int tile, uint32_t upper, uint32_t lower) {
      const float4 known = scaled(recalled[tile], own[8 * tile].kept, own[8 * tile + 1].kept);
      return float4{low_of(upper) - known.x, high_of(upper) - known.y, low_of(lower) - known.z,
                    high_of(lower) - known.w};
    };
    const uint4 a = as_operand(missing(2 * step, v.x, v.y), missing(2 * step + 1, v.z, v.w));
    // T is a lower triangle.
#pragma unroll
    for (int half = step; half < 2; ++half) {
      const uint16_t* row = stage.records[row_of(half)].corrections;
      multiply_add_both(&corrections[2 * half], a,
                        load_matrices(shared_address(row + 16 * step + 8 * piece_by_pairs(lane))));
    }
  }
}

NYBBLE_DEVICE void advance_state(WarpState& state, const ScanStage& stage, const float4 (&corrections)[4], int lane) {
  const float kept = stage.records[stage.chunk.rows - 1].kept;
  const DeltaRecord* own = stage.records + lane % 4 * 2;
  const auto lasting = [&](int tile) {
    return scaled(corrections[tile], own[8 * tile].lasting, own[8 * tile + 1].lasting);
  };
#pragma unroll
  for (float4& tile : state.tiles) tile = scaled(tile, kept, kept);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 a = as_operand(lasting(2 * half), lasting(2 * half + 1));
#pragma unroll
    for (int step = 0; step < kStateTiles / 2; ++step) {
      const uint32_t at = swizzled<kTileRowBytes>(16 * half + lane % 16, 2 * step + lane / 16);
      multiply_add_both(&state.tiles[2 * step], a, load_matrices_transposed(shared_address(stage.keys) + at));
    }
  }
}

// One of the warps that carry the state. It meets the block twice a chunk: when S is handed over, and when U is.
NYBBLE_DEVICE void carry_state(const DeltaNetArgs& args, const DeltaRun& run, const ScanStage* stages,
                               Handover& handover, int warp, int lane) {
  const int warp_of_head = blockIdx.x * kScanWarps + warp;
  WarpState state(args, args.step.loaded_slots[args.step.chunks[run.first_chunk].sequence], blockIdx.y, warp_of_head);
  wait_for_last_kernel();
#pragma unroll 1
  for (int index = 0, place = 0; index < run.chunks; ++index, place = next_stage(place)) {
#pragma unroll
    for (int step = 0; step < kStateTiles / 2; ++step) handover.state[step][lane] = state_operand(state, step);
    meet_block();
    const ScanStage& stage = stages[place];
    float4 corrections[4] = {};
    find_corrections(state, stage, warp, lane, corrections);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      handover.corrections[half][lane] = as_operand(corrections[2 * half], corrections[2 * half + 1]);
    meet_block();
    advance_state(state, stage, corrections, lane);
    if (const int slot = stage.chunk.stored_slot; slot >= 0) state.store(args, slot, blockIdx.y, warp_of_head);
  }
}

// The outputs of a chunk for a warp's 16 values, as [16 tokens][8 values]. Operand A of a transposed matrix is also two
// operands B of the matrix itself, so here tokens are rows, and a lane has neighbouring values to store.
class ChunkOutputs {
 public:
  // Q S.
  NYBBLE_DEVICE ChunkOutputs(const ScanStage& stage, const Handover& handover, int lane) {
#pragma unroll
    for (int step = 0; step < kStateTiles / 2; ++step) {
      const uint4 state = handover.state[step][lane];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t at = swizzled<kTileRowBytes>(16 * half + lane % 16, 2 * step + lane / 16);
        add(half, load_matrices(shared_address(stage.queries) + at), state);
      }
    }
  }

  // Applies `kept`, and adds P U.
  NYBBLE_DEVICE void correct(const ScanStage& stage, const Handover& handover, int lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float upper = stage.records[16 * half + lane / 4].kept;
      const float lower = stage.records[16 * half + lane / 4 + 8].kept;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float4& sum = sums_[half][i];
        sum = {sum.x * upper, sum.y * upper, sum.z * lower, sum.w * lower};
      }
#pragma unroll
      for (int step = 0; step <= half; ++step) {
        const uint16_t* row = stage.records[16 * half + lane % 16].scores;
        add(half, load_matrices(shared_address(row + 16 * step + lane / 16 * 8)), handover.corrections[step][lane]);
      }
    }
  }

  NYBBLE_DEVICE void write(const Matrix& output, const DeltaChunk& chunk, int column, int lane) const {
    uint16_t* to = output.row<uint16_t>(chunk.first_row + lane / 4) + column + lane % 4 * 2;
#pragma unroll
    for (int eight = 0; eight < kDeltaChunkRows / 8; ++eight, to += 8 * output.stride) {
      const auto pair = [&](const float4& sum) {
        return eight % 2 == 0 ? make_pair(sum.x, sum.y) : make_pair(sum.z, sum.w);
      };
      // Without a branch, which would keep the rows from overlapping.
      asm volatile(
          "{\n.reg .pred inside;\nsetp.lt.s32 inside, %0, %1;\n@inside st.global.b32 [%2], %3;\n"
          "@inside st.global.b32 [%2 + 16], %4;\n}" ::"r"(8 * eight + lane / 4),
          "r"(chunk.rows), "l"(to), "r"(pair(sums_[eight / 2][0])), "r"(pair(sums_[eight / 2][1])));
    }
  }

 private:
  NYBBLE_DEVICE void add(int half, const uint4& a, const uint4& transposed) {
    multiply_add(sums_[half][0], a, transposed.x, transposed.z);
    multiply_add(sums_[half][1], a, transposed.y, transposed.w);
  }

  float4 sums_[2][2] = {};
};

// The last saved window of a sequence, which ends before `row`.
struct SavedWindow {
  int slot;
  int row;
};

// A channel has one thread, which reads all that it needs of the last window before it writes the new one.
NYBBLE_DEVICE void store_window(const DeltaNetArgs& args, int head, SavedWindow last, SavedWindow next) {
#pragma unroll 1
  for (int own = blockIdx.x * kScanThreads + threadIdx.x; own < kDeltaChannels; own += kHeadWarps * kWarp) {
    float window[kPast] = {};
#pragma unroll
    for (int i = 0; i < kPast; ++i) {
      const int row = next.row - kPast + i;
      if (row >= last.row) window[i] = value_at(args.qkv, row, column_of(args, head, own));
      if (row < last.row && last.slot >= 0)
        window[i] = window_of(args, last.slot, head)[(row - last.row + kPast) * kDeltaChannels + own];
    }
#pragma unroll
    for (int i = 0; i < kPast; ++i) window_of(args, next.slot, head)[i * kDeltaChannels + own] = window[i];
  }
}

// The partners of the warps that carry the state, which are the block's first.
NYBBLE_DEVICE void make_outputs(const DeltaNetArgs& args, const DeltaRun& run, ScanStage* stages,
                                const Handover& handover, int warp, int lane) {
  const int head = blockIdx.y;
  const DeltaChunk* chunks = args.step.chunks + run.first_chunk;
  DeltaChunk coming = chunks[0];
  SavedWindow saved = {args.step.loaded_slots[coming.sequence], coming.first_row};
  const TileFetcher<kTileRowBytes> fetch_head(args.mixed, column_of(args, head, 0));
  const TileFetcher<kScanValueBytes> fetch_values(
      args.mixed, column_of(args, head, 2 * kDeltaDim) + blockIdx.x * kScanWarps * kWarpValues);
  const auto fetch = [&](int index, ScanStage& stage) {
    if (index < run.chunks) {
      const auto* rows = reinterpret_cast<const uint8_t*>(args.mixed.row<uint16_t>(coming.first_row));
      const uint32_t row_bytes = 2 * args.mixed.stride;
      fetch_head(shared_address(stage.queries), rows, row_bytes, coming.rows);
      fetch_head(shared_address(stage.keys), rows + args.key_heads * kTileRowBytes, row_bytes, coming.rows);
      fetch_values(shared_address(stage.values), rows, row_bytes, coming.rows);
      fetch_records(shared_address(stage.records), records_of(args, head, coming), coming.rows);
      if (threadIdx.x == 0) stage.chunk = coming;
      coming = chunks[min(index + 1, run.chunks - 1)];
    }
    commit_copies();
  };
  wait_for_last_kernel();

#pragma unroll 1
  for (int index = 0; index < kScanStages - 1; ++index) fetch(index, stages[index]);
#pragma unroll 1
  for (int index = 0, place = 0; index < run.chunks; ++index, place = next_stage(place)) {
    wait_for_copies<kScanStages - 2>();
    meet_block();
    const ScanStage& stage = stages[place];
    const DeltaChunk chunk = stage.chunk;
    ChunkOutputs outputs(stage, handover, lane);
    fetch(index + kScanStages - 1, stages[place == 0 ? kScanStages - 1 : place - 1]);
    meet_block();
    outputs.correct(stage, handover, lane);
    outputs.write(args.output, chunk, head * kDeltaDim + (blockIdx.x * kScanWarps + warp) * kWarpValues, lane);
    if (chunk.stored_slot < 0) continue;
    const SavedWindow next = {chunk.stored_slot, chunk.first_row + chunk.rows};
    store_window(args, head, saved, next);
    saved = next;
  }
}

struct ScanMemory {
  ScanStage stages[kScanStages];
  Handover handovers[kScanWarps];
};
static_assert(sizeof(ScanMemory) <= kMaxSharedBytes - 1024);

// Block (x, y, z) takes a part x of value head y through the chunks of run z.
__global__ void __launch_bounds__(2 * kScanThreads, 1) delta_scan(const __grid_constant__ DeltaNetArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto& memory = *reinterpret_cast<ScanMemory*>(shared);
  const int warp = threadIdx.x / kWarp % kScanWarps;
  const int lane = threadIdx.x % kWarp;
  const DeltaRun run = args.step.runs[blockIdx.z];
  if (threadIdx.x < kScanThreads) {
    make_outputs(args, run, memory.stages, memory.handovers[warp], warp, lane);
  } else {
    carry_state(args, run, memory.stages, memory.handovers[warp], warp, lane);
  }
}

// Block (x, y) norms value head y of chunk x in place.
__global__ void __launch_bounds__(kTileThreads) delta_norm(const __grid_constant__ DeltaNetArgs args) {
  let_next_kernel_start();
  const DeltaChunk chunk = args.step.chunks[blockIdx.x];
  const int first = threadIdx.x % kRowLanes * kLaneValues;
  const Eight weights = load_eight(args.norm_weight + first);
  const auto place = [&](const Matrix& matrix, int i) {
    const int row = chunk.first_row + min(first_own_row() + i, chunk.rows - 1);
    return reinterpret_cast<uint4*>(matrix.row<uint16_t>(row) + blockIdx.y * kDeltaDim + first);
  };
  wait_for_last_kernel();

  uint4 inputs[kLaneRows] = {};
  uint4 gates[kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    if (first_own_row() + i < chunk.rows) inputs[i] = *place(args.output, i);
    gates[i] = *place(args.norm_gates, i);
  }
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    Eight own = widened(inputs[i]);
    const Eight gate = widened(gates[i]);
    const float factor = rsqrtf(squares_of_row(own) / kDeltaDim + args.norm_epsilon);
#pragma unroll
    for (int j = 0; j < kLaneValues; ++j) own.values[j] *= weights.values[j] * norm_gate(args, gate.values[j]);
    if (first_own_row() + i < chunk.rows) *place(args.output, i) = narrowed(own, factor);
  }
}

}  // namespace
}  // namespace nybble::cuda::delta

namespace nybble::cuda {

cudaError_t launch_delta_chunks(const Queue& queue, const DeltaNetArgs& args) {
  using namespace delta;
  const DeltaStep& step = args.step;
  cudaError_t status = launch(queue, delta_prepare, dim3(step.chunk_count, args.key_heads), kTileThreads, 0, args);
  if (status != cudaSuccess) return status;
  // Blocks that started while the last kernel ends would crowd onto the multiprocessors that come free first.
  Queue in_turn = queue;
  in_turn.overlaps = false;
  status = launch(in_turn, delta_scan, dim3(kHeadWarps / kScanWarps, args.value_heads, step.run_count),
                  2 * kScanThreads, sizeof(ScanMemory), args);
  if (status != cudaSuccess) return status;
  return launch(queue, delta_norm, dim3(step.chunk_count, args.value_heads), kTileThreads, 0, args);
}

}  // namespace nybble::cuda
