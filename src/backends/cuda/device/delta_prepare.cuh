#pragma once

// The part of the chunked delta rule that needs no state, for delta_chunks.cu, which explains its names.
//
// A block takes one chunk and one key head. It convolves q, k and the v of each of that head's value heads, multiplies
// K K^T and Q K^T once for them all, and then a warp for each value head solves for T, a lane for each column.

#include "backends/cuda/device/delta_net.cuh"

namespace nybble::cuda::delta {

// A tile is one head of a chunk. A thread takes a few values of a few consecutive rows.
inline constexpr int kTileRowBytes = 2 * kDeltaDim;
inline constexpr int kTileBytes = kDeltaChunkRows * kTileRowBytes;
inline constexpr int kLaneValues = 8;
inline constexpr int kLaneRows = 4;
inline constexpr int kRowLanes = kDeltaDim / kLaneValues;
inline constexpr int kTileThreads = kRowLanes * kDeltaChunkRows / kLaneRows;
static_assert(kTileThreads == 4 * kWarp && kDeltaChunkRows == kWarp);

struct Eight {
  float values[kLaneValues];
};

NYBBLE_DEVICE int first_own_row() { return threadIdx.x / kRowLanes * kLaneRows; }
NYBBLE_DEVICE float low_of(uint32_t pair) { return bits_float(pair << 16); }
NYBBLE_DEVICE float high_of(uint32_t pair) { return bits_float(pair & 0xFFFF0000); }

NYBBLE_DEVICE Eight widened(const uint4& v) {
  return {{low_of(v.x), high_of(v.x), low_of(v.y), high_of(v.y), low_of(v.z), high_of(v.z), low_of(v.w), high_of(v.w)}};
}

NYBBLE_DEVICE uint4 narrowed(const Eight& eight, float factor) {
  const auto pair = [&](int i) { return make_pair(factor * eight.values[i], factor * eight.values[i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

NYBBLE_DEVICE Eight load_eight(const float* from) {
  const float4 low = reinterpret_cast<const float4*>(from)[0];
  const float4 high = reinterpret_cast<const float4*>(from)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

NYBBLE_DEVICE float squares_of_row(const Eight& own) {
  float squares = 0;
#pragma unroll
  for (const float value : own.values) squares = fmaf(value, value, squares);
  return reduce_lanes(squares, kRowLanes, Add());
}

// What a lane names to load_matrices(), to get two pieces of 16 bytes for eight rows and then for the next eight.
NYBBLE_DEVICE int row_by_pairs(int lane) { return lane % 8 + lane / 16 * 8; }
NYBBLE_DEVICE int piece_by_pairs(int lane) { return lane / 8 % 2; }

// For two neighbouring tiles of sums.
NYBBLE_DEVICE void multiply_add_both(float4* sums, const uint4& a, const uint4& b) {
  multiply_add(sums[0], a, b.x, b.y);
  multiply_add(sums[1], a, b.z, b.w);
}

NYBBLE_DEVICE DeltaRecord* records_of(const DeltaNetArgs& args, int head, const DeltaChunk& chunk) {
  return args.records + static_cast<size_t>(head) * args.rows + chunk.first_row;
}

// Writes part 0, 1 or 2 of a value head's [q | k | v] to args.mixed, and q and k, of unit length, to `tiles` too.
NYBBLE_DEVICE void convolve_tile(const DeltaNetArgs& args, const DeltaChunk& chunk, int sequence_start, int head,
                                 int part, uint8_t* tiles) {
  const int piece = threadIdx.x % kRowLanes;
  const int own = part * kDeltaDim + piece * kLaneValues;
  const int column = column_of(args, head, own);
  const int first_row = chunk.first_row + first_own_row() - kPast;
  uint4 rows[kPast + kLaneRows];
#pragma unroll
  for (int i = 0; i < kPast + kLaneRows; ++i) {
    const int row = min(max(first_row + i, sequence_start), chunk.first_row + chunk.rows - 1);
    rows[i] = *reinterpret_cast<const uint4*>(args.qkv.row<uint16_t>(row) + column);
  }
  float4 taps[kLaneValues];
#pragma unroll
  for (int j = 0; j < kLaneValues; ++j) taps[j] = args.taps[column + j];
  // The window holds inputs, which were bf16.
#pragma unroll
  for (int i = 0; i < kPast; ++i) {
    if (first_row + i >= sequence_start) continue;
    const int slot = args.step.loaded_slots[chunk.sequence];
    const int place = (first_row + i - sequence_start + kPast) * kDeltaChannels + own;
    rows[i] = slot < 0 ? uint4{} : narrowed(load_eight(window_of(args, slot, head) + place), 1);
  }

#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    const Eight window[] = {widened(rows[i]), widened(rows[i + 1]), widened(rows[i + 2]), widened(rows[i + 3])};
    Eight mixed;
#pragma unroll
    for (int j = 0; j < kLaneValues; ++j) {
      mixed.values[j] =
          convolved(taps[j], window[0].values[j], window[1].values[j], window[2].values[j], window[3].values[j]);
    }
    const float factor =
        part == 2 ? 1 : (part == 0 ? kQueryScale : 1) * rsqrtf(squares_of_row(mixed) + args.length_epsilon);
    const int row = first_own_row() + i;
    const uint4 bits = row < chunk.rows ? narrowed(mixed, factor) : uint4{};
    if (part < 2) *reinterpret_cast<uint4*>(tiles + part * kTileBytes + swizzled<kTileRowBytes>(row, piece)) = bits;
    if (row < chunk.rows) *reinterpret_cast<uint4*>(args.mixed.row<uint16_t>(chunk.first_row + row) + column) = bits;
  }
}

// Q K^T and then K K^T.
using DotProducts = float[2 * kDeltaChunkRows][kDeltaChunkRows + 8];

// A warp takes 16 of the rows of both tiles.
NYBBLE_DEVICE void multiply_by_keys(uint32_t tiles, DotProducts& products, int warp, int lane) {
  float4 sums[4] = {};
#pragma unroll
  for (int step = 0; step < kDeltaDim / 16; ++step) {
    const uint4 a = load_matrices(tiles + swizzled<kTileRowBytes>(16 * warp + lane % 16, 2 * step + lane / 16));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t at = swizzled<kTileRowBytes>(16 * half + row_by_pairs(lane), 2 * step + piece_by_pairs(lane));
      multiply_add_both(&sums[2 * half], a, load_matrices(tiles + kTileBytes + at));
    }
  }
#pragma unroll
  for (int tile = 0; tile < 4; ++tile) {
    const int column = 8 * tile + lane % 4 * 2;
    *reinterpret_cast<float2*>(&products[16 * warp + lane / 4][column]) = {sums[tile].x, sums[tile].y};
    *reinterpret_cast<float2*>(&products[16 * warp + lane / 4 + 8][column]) = {sums[tile].z, sums[tile].w};
  }
}

// The decays only scale rows and columns, so it solves without them and applies d to the solution.
NYBBLE_DEVICE void write_records(const DeltaNetArgs& args, const DeltaChunk& chunk, int head,
                                 const DotProducts& products, int lane) {
  const bool is_inside = lane < chunk.rows;
  const int row = chunk.first_row + min(lane, chunk.rows - 1);
  const float beta = sigmoid(value_at(args.gates, row, head));
  const float time = value_at(args.gates, row, args.value_heads + head) + args.rates[args.value_heads + head];
  float log_kept = is_inside ? log_decay(args.rates[head], time) : 0;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float before = __shfl_sync(kAllLanes, log_kept, max(lane - distance, 0));
    if (lane >= distance) log_kept += before;
  }
  const float log_lasting = __shfl_sync(kAllLanes, log_kept, kWarp - 1) - log_kept;
  DeltaRecord* records = records_of(args, head, chunk);
  if (is_inside) {
    records[lane].kept = expf(log_kept);
    records[lane].lasting = expf(log_lasting);
  }

  float column[kDeltaChunkRows];
#pragma unroll
  for (int i = 0; i < kDeltaChunkRows; ++i) {
    float rest = i == lane ? 1 : 0;
#pragma unroll
    for (int m = 0; m < i; ++m) rest = fmaf(-products[kDeltaChunkRows + i][m], column[m], rest);
    column[i] = __shfl_sync(kAllLanes, beta, i) * rest;
    const float log_between = __shfl_sync(kAllLanes, log_kept, i) - log_kept;
    const float decay = lane <= i ? __expf(log_between) : 0;
    if (i < chunk.rows) {
      records[i].corrections[lane] = to_bf16(decay * column[i]);
      records[i].scores[lane] = to_bf16(decay * products[i][lane]);
    }
  }
}

static __global__ void __launch_bounds__(kTileThreads, 4) delta_prepare(const __grid_constant__ DeltaNetArgs args) {
  __shared__ __align__(128) uint8_t tiles[2 * kTileBytes];
  __shared__ __align__(16) DotProducts products;
  const DeltaChunk chunk = args.step.chunks[blockIdx.x];
  const int sequence_start = args.step.spans[chunk.sequence].first_row;
  const int group = args.value_heads / args.key_heads;
  const int first_head = blockIdx.y * group;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  wait_for_last_kernel();

#pragma unroll 1
  for (int tile = 0; tile < 2 + group; ++tile)
    convolve_tile(args, chunk, sequence_start, first_head + max(tile - 2, 0), min(tile, 2), tiles);
  __syncthreads();
  multiply_by_keys(shared_address(tiles), products, warp, lane);
  __syncthreads();
#pragma unroll 1
  for (int head = warp; head < group; head += kTileThreads / kWarp)
    write_records(args, chunk, first_head + head, products, lane);
}

}  // namespace nybble::cuda::delta
