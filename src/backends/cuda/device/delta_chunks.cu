// A gated delta net for prompts: the chunked delta rule, on bf16 tensor cores with an fp32 state.
//
// Take a chunk's q, k and v as the rows of Q, K and V, and let d(i, j) be the decay from after token j through token i.
// With the state S before the chunk, the corrections that its tokens write are U = T (V - kept K S), where
// T = (I + beta d K K^T, below the diagonal)^-1 beta. The outputs are kept Q S + P U, where P = d Q K^T up to the
// diagonal, and the next state is kept(last) S + K^T lasting U. DeltaRecord says what `kept` and `lasting` are.
//
// T and P do not depend on S, so one kernel prepares all chunks at once. A second carries the state through them, and a
// third norms the outputs. Memory bounds the first and the last, and the latency of a chunk's products the second.

#include "backends/cuda/device/delta_prepare.cuh"

namespace nybble::cuda::delta {
namespace {

// The columns of S do not depend on each other, so a head is shared among blocks, to occupy more multiprocessors.
constexpr int kScanWarps = 4;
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

// Rows past the chunk's end become zeros, which change nothing.
template <int kRowBytes>
NYBBLE_DEVICE void fetch_tile(uint8_t* tile, const Matrix& mixed, const DeltaChunk& chunk, int column) {
  constexpr int kPieces = kRowBytes / 16;
  const int piece = threadIdx.x % kPieces;
  const uint16_t* from = mixed.row<uint16_t>(chunk.first_row) + column + 8 * piece;
#pragma unroll
  for (int first = 0; first < kDeltaChunkRows; first += kScanThreads / kPieces) {
    const int row = first + threadIdx.x / kPieces;
    const bool is_inside = row < chunk.rows;
    copy_async(shared_address(tile) + swizzled<kRowBytes>(row, piece), from + (is_inside ? row * mixed.stride : 0),
               is_inside ? 16 : 0);
  }
}

NYBBLE_DEVICE void fetch_records(ScanStage& stage, const DeltaRecord* records, int rows) {
  constexpr int kPieces = sizeof(DeltaRecord) / 16;
#pragma unroll
  for (int first = 0; first < kDeltaChunkRows * kPieces; first += kScanThreads) {
    const int piece = first + threadIdx.x;
    const bool is_inside = piece < rows * kPieces;
    if (piece < kDeltaChunkRows * kPieces) {
      copy_async(shared_address(stage.records) + 16 * piece,
                 reinterpret_cast<const uint4*>(records) + (is_inside ? piece : 0), is_inside ? 16 : 0);
    }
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

// sums += a L^T, for the lower triangle L that starts at `first` in each record.
NYBBLE_DEVICE void add_triangle(float4 (&sums)[4], const uint4 (&a)[2], const uint16_t* first, int lane) {
  const uint32_t own = shared_address(first) + row_by_pairs(lane) * sizeof(DeltaRecord) + piece_by_pairs(lane) * 16;
#pragma unroll
  for (int step = 0; step < 2; ++step) {
#pragma unroll
    for (int half = step; half < 2; ++half)
      multiply_add_both(&sums[2 * half], a[step], load_matrices(own + 16 * half * sizeof(DeltaRecord) + 32 * step));
  }
}

// Everything is transposed, so that a warp's own sums are always operand A, and warps exchange nothing. `outputs` gets
// the warp's 16 values of the chunk's 32 tokens.
NYBBLE_DEVICE void run_chunk(WarpState& state, const ScanStage& stage, int warp, int lane, float4 (&outputs)[4]) {
  const uint32_t keys = shared_address(stage.keys);
  float4 recalled[4] = {};
#pragma unroll
  for (int step = 0; step < kStateTiles / 2; ++step) {
    const uint4 a = as_operand(state.tiles[2 * step], state.tiles[2 * step + 1]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t at = swizzled<kTileRowBytes>(16 * half + row_by_pairs(lane), 2 * step + piece_by_pairs(lane));
      multiply_add_both(&recalled[2 * half], a, load_matrices(keys + at));
      multiply_add_both(&outputs[2 * half], a, load_matrices(shared_address(stage.queries) + at));
    }
  }

  const DeltaRecord* own = stage.records + lane % 4 * 2;
  uint4 operand[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 v = load_matrices_transposed(
        shared_address(stage.values) +
        swizzled<kScanValueBytes>(16 * half + row_by_pairs(lane), 2 * warp + piece_by_pairs(lane)));
    const auto missing = [&](int tile, uint32_t upper, uint32_t lower) {
      const float first = own[8 * tile].kept;
      const float second = own[8 * tile + 1].kept;
      outputs[tile] = scaled(outputs[tile], first, second);
      const float4 known = scaled(recalled[tile], first, second);
      return float4{low_of(upper) - known.x, high_of(upper) - known.y, low_of(lower) - known.z,
                    high_of(lower) - known.w};
    };
    operand[half] = as_operand(missing(2 * half, v.x, v.y), missing(2 * half + 1, v.z, v.w));
  }
  float4 corrections[4] = {};
  add_triangle(corrections, operand, stage.records->corrections, lane);

  const float kept = stage.records[stage.chunk.rows - 1].kept;
#pragma unroll
  for (float4& tile : state.tiles) tile = scaled(tile, kept, kept);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto lasting = [&](int tile) {
      return scaled(corrections[tile], own[8 * tile].lasting, own[8 * tile + 1].lasting);
    };
    const uint4 a = as_operand(lasting(2 * half), lasting(2 * half + 1));
#pragma unroll
    for (int step = 0; step < kStateTiles / 2; ++step) {
      multiply_add_both(
          &state.tiles[2 * step], a,
          load_matrices_transposed(keys + swizzled<kTileRowBytes>(16 * half + lane % 16, 2 * step + lane / 16)));
    }
    operand[half] = as_operand(corrections[2 * half], corrections[2 * half + 1]);
  }
  add_triangle(outputs, operand, stage.records->scores, lane);
}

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

// Block (x, y, z) takes a part x of value head y through the chunks of run z.
__global__ void __launch_bounds__(kScanThreads) delta_scan(const __grid_constant__ DeltaNetArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto* stages = reinterpret_cast<ScanStage*>(shared);
  const int head = blockIdx.y;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int warp_of_head = blockIdx.x * kScanWarps + warp;
  const DeltaRun run = args.step.runs[blockIdx.z];
  const DeltaChunk* chunks = args.step.chunks + run.first_chunk;
  DeltaChunk coming = chunks[0];
  SavedWindow saved = {args.step.loaded_slots[coming.sequence], coming.first_row};
  WarpState state(args, saved.slot, head, warp_of_head);
  const int query_column = column_of(args, head, 0);
  const int value_column = column_of(args, head, 2 * kDeltaDim) + blockIdx.x * kScanWarps * kWarpValues;
  const auto fetch = [&](int index) {
    if (index < run.chunks) {
      ScanStage& stage = stages[index % kScanStages];
      fetch_tile<kTileRowBytes>(stage.queries, args.mixed, coming, query_column);
      fetch_tile<kTileRowBytes>(stage.keys, args.mixed, coming, query_column + args.key_heads * kDeltaDim);
      fetch_tile<kScanValueBytes>(stage.values, args.mixed, coming, value_column);
      fetch_records(stage, records_of(args, head, coming), coming.rows);
      if (threadIdx.x == 0) stage.chunk = coming;
      coming = chunks[min(index + 1, run.chunks - 1)];
    }
    commit_copies();
  };
  wait_for_last_kernel();

#pragma unroll 1
  for (int index = 0; index < kScanStages - 1; ++index) fetch(index);
#pragma unroll 1
  for (int index = 0; index < run.chunks; ++index) {
    wait_for_copies<kScanStages - 2>();
    __syncthreads();
    fetch(index + kScanStages - 1);
    const ScanStage& stage = stages[index % kScanStages];
    const DeltaChunk chunk = stage.chunk;
    float4 outputs[4] = {};
    run_chunk(state, stage, warp, lane, outputs);

    uint16_t* to =
        args.output.row<uint16_t>(chunk.first_row) + head * kDeltaDim + warp_of_head * kWarpValues + lane / 4;
    const auto write = [&](int row, float upper, float lower) {
      if (row >= chunk.rows) return;
      to[row * args.output.stride] = to_bf16(upper);
      to[row * args.output.stride + 8] = to_bf16(lower);
    };
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      write(8 * tile + lane % 4 * 2, outputs[tile].x, outputs[tile].z);
      write(8 * tile + lane % 4 * 2 + 1, outputs[tile].y, outputs[tile].w);
    }
    if (chunk.stored_slot < 0) continue;
    state.store(args, chunk.stored_slot, head, warp_of_head);
    const SavedWindow next = {chunk.stored_slot, chunk.first_row + chunk.rows};
    store_window(args, head, saved, next);
    saved = next;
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
  status = launch(in_turn, delta_scan, dim3(kHeadWarps / kScanWarps, args.value_heads, step.run_count), kScanThreads,
                  kScanStages * sizeof(ScanStage), args);
  if (status != cudaSuccess) return status;
  return launch(queue, delta_norm, dim3(step.chunk_count, args.value_heads), kTileThreads, 0, args);
}

}  // namespace nybble::cuda
