#pragma once

// Hopper's product for a single token, which should keep memory busy from one kernel into the next.
//
// Each multiprocessor has one block of this kernel and one of the next, which is already loading weights. A block takes
// consecutive strips, cut into runs of about 2 KB, and each warp takes consecutive runs through a ring of its own that
// the copy engine fills. A stage is a run's codes and then its records. The input stays in shared memory.
//
// One token leaves the columns of operand B free, so columns 2t and 2t + 1 take the input of the run's tile t. One load
// of B then serves the whole run, and lane 4g + t keeps the sums of tile t. The sums are added in a fixed order.

#include <algorithm>
#include <bit>
#include <type_traits>

#include "backends/cuda/device/hopper.cuh"
#include "backends/cuda/device/one_row_input.cuh"
#include "backends/cuda/device/weight_traits.cuh"

namespace nybble::cuda {

// A deeper ring only lengthens the queues in which the small loads of other kernels wait.
inline constexpr int kOneRowStages = 2;
inline constexpr int kPairsInStrip = kStripRows / 2;

template <typename Reader>
inline constexpr int kRunTiles = 2048 / Reader::kCodeBytes;

struct OneRowArgs {
  ProductArgs product;
  OneRowInput::Args input;
  int least_strips;
  uint32_t larger_blocks;  // the first ones, which have one strip more
  int runs;                // in a strip
  int record_shift;        // from a tile to its record
  int stage_bytes;
  // In shared memory, after the input.
  int rings_at;
  int sums_at;
  int barriers_at;
};

// A place among a block's strips.
template <typename Reader>
struct WeightRun {
  static constexpr int kTiles = kRunTiles<Reader>;

  NYBBLE_DEVICE void advance(const WeightLayout& layout) {
    first += kTiles;
    if (first < layout.tiles) return;
    first = 0;
    ++strip;
  }
  NYBBLE_DEVICE int tiles(const WeightLayout& layout) const { return min(kTiles, layout.tiles - first); }

  int strip;
  int first;
};

// The sums of rows 2g and 2g + 1 over tile t of a run. Tiles past the run's end hold anything, and give zeros.
template <typename Reader>
NYBBLE_DEVICE float2 multiply_run(const OneRowArgs& args, const WeightRun<Reader>& run, const uint8_t* stage,
                                  uint32_t input, int lane) {
  constexpr int kRun = kRunTiles<Reader>;
  // A lane has one tile's sums, so it can apply that tile's scale and zero point to them, and not to every code.
  constexpr bool kScalesSums = std::is_same_v<Reader, TileReader<Element::kInt4, Scaling::kGroup64>>;
  const uint8_t* records = stage + kRun * Reader::kCodeBytes;
  const auto record_at = [&](int tile) { return (tile >> args.record_shift) * args.product.layout.record_bytes; };
  const bool zero_points = args.product.layout.zero_points;
  const int column_tile = run.first + lane % 8 / 2 % kRun;
  const uint4 halves[2] = {load_matrices(input + swizzled<kTokenBytes>(column_tile, lane / 8)),
                           load_matrices(input + swizzled<kTokenBytes>(column_tile, 4 + lane / 8))};
  const auto multiply_tile = [&](const auto& operand) {
    float4 sums = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply_add(sums, operand(2 * half), halves[half].x, halves[half].y);
      multiply_add(sums, operand(2 * half + 1), halves[half].z, halves[half].w);
    }
    return float2{sums.x, sums.z};
  };
  float2 own = {};
#pragma unroll
  for (int tile = 0; tile < kRun; ++tile) {
    Reader reader;
    reader.load(stage + tile * Reader::kCodeBytes, records + record_at(tile), zero_points, lane);
    const float2 sums =
        multiply_tile([&](int step) { return kScalesSums ? reader.codes(step) : reader.operand(step); });
    if (tile == 0 || tile == lane % 4) own = sums;
  }
  if constexpr (kScalesSums) {
    constexpr uint32_t kOnes = 0x3F803F80;
    const float inputs = multiply_tile([](int) { return uint4{kOnes, kOnes, kOnes, kOnes}; }).x;
    Reader reader;
    reader.load(stage, records + record_at(lane % 4), zero_points, lane);
    own = {reader.scaled_sum(own.x, inputs, 0), reader.scaled_sum(own.y, inputs, 1)};
  }
  return lane % 4 < run.tiles(args.product.layout) ? own : float2{};
}

template <typename Reader>
__global__ void __launch_bounds__(kOneRowThreads, 2) product_one_row(const __grid_constant__ OneRowArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  const ProductArgs& product = args.product;
  const WeightLayout& layout = product.layout;
  // The shuffle tells the compiler that all lanes agree, which moves the addresses to uniform registers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int lane = threadIdx.x % kWarp;
  const uint32_t barriers = shared_address(shared) + args.barriers_at + warp * kOneRowStages * sizeof(uint64_t);
  if (lane < kOneRowStages) init_barrier(barriers + lane * sizeof(uint64_t), 1);
  fence_for_async_units();
  __syncwarp();

  OneRowInput input(args.input, shared, warp);
  const int first_strip = blockIdx.x * args.least_strips + min(blockIdx.x, args.larger_blocks);
  const int strips = args.least_strips + (blockIdx.x < args.larger_blocks ? 1 : 0);
  const int runs_a_warp = max(1, ceil_div(strips * args.runs, kOneRowWarps));
  const Range runs = {warp * runs_a_warp, min((warp + 1) * runs_a_warp, strips * args.runs)};
  WeightRun<Reader> run = {runs.begin / args.runs, runs.begin % args.runs * kRunTiles<Reader>};
  WeightRun<Reader> ahead = run;
  const uint8_t* ring = shared + args.rings_at + warp * kOneRowStages * args.stage_bytes;
  // A single token's pairs are in the order of their tiles.
  const int row = blockIdx.y;
  const bool waits_for_routes = product.routes.tiles != nullptr && !product.routes_are_old;
  const BlockWork work(product, 1, row, blockIdx.x);
  if (work.rows == 0) return wait_for_last_kernel();
  if (waits_for_routes) input.load(BlockWork::input_row(product, row));
  const uint8_t* weights = work.strip_at(product, first_strip);
  const auto fetch = [&](int stage) {
    const uint32_t to = shared_address(ring) + stage * args.stage_bytes;
    const uint32_t barrier = barriers + stage * sizeof(uint64_t);
    const uint32_t strip_at = ahead.strip * layout.strip_bytes;
    const int code_bytes = ahead.tiles(layout) * Reader::kCodeBytes;
    const int record_bytes =
        Reader::kRecordBytes == 0 ? 0 : (((ahead.tiles(layout) - 1) >> args.record_shift) + 1) * layout.record_bytes;
    if (is_elected()) {
      arrive_expecting(barrier, code_bytes + record_bytes);
      stream_bulk(to, weights + (strip_at + ahead.first * Reader::kCodeBytes), code_bytes, barrier);
      if constexpr (Reader::kRecordBytes > 0) {
        stream_bulk(to + kRunTiles<Reader> * Reader::kCodeBytes,
                    weights + (strip_at + layout.records_at + (ahead.first >> args.record_shift) * layout.record_bytes),
                    record_bytes, barrier);
      }
    }
    ahead.advance(layout);
  };
#pragma unroll 1
  for (int stage = 0; stage < min(int{kOneRowStages}, runs.size()); ++stage) fetch(stage);

  // Each thread finishes a pair of outputs, from the warps that had a part of its strip.
  const int own_strip = threadIdx.x / kPairsInStrip;
  const int own_row = own_strip < strips ? row : product.rows;
  const OutputPair output(product, work, own_strip < strips ? first_strip + own_strip : product.outputs,
                          threadIdx.x % kPairsInStrip * 4);
  Range warps;
  if (own_strip < strips)
    warps = {own_strip * args.runs / runs_a_warp, ((own_strip + 1) * args.runs - 1) / runs_a_warp + 1};
  // The next kernel starts before the last has ended, unless that makes routes, which the next would take for old.
  if (!product.routes_are_old) wait_for_last_kernel();
  let_next_kernel_start();
  wait_for_last_kernel();
  if (!waits_for_routes) input.load(BlockWork::input_row(product, row));
  const float3 before = output.read(product, own_row);
  input.finish();

  // No two parts have the same strip + warp.
  auto* parts = reinterpret_cast<float2*>(shared + args.sums_at);
  float2 sums = {};
#pragma unroll 1
  for (int done = 0; done < runs.size(); ++done) {
    const int stage = done % kOneRowStages;
    wait_for_phase(barriers + stage * sizeof(uint64_t), done / kOneRowStages % 2);
    const float2 more = multiply_run(args, run, ring + stage * args.stage_bytes, shared_address(shared), lane);
    sums = {sums.x + more.x, sums.y + more.y};
    __syncwarp();
    if (done + kOneRowStages < runs.size()) fetch(stage);
    const int strip = run.strip;
    run.advance(layout);
    if (run.first != 0 && done + 1 < runs.size()) continue;
    sums = {reduce_lanes(sums.x, 4, Add()), reduce_lanes(sums.y, 4, Add())};
    if (lane % 4 == 0) parts[(strip + warp) * kPairsInStrip + lane / 4] = sums;
    sums = {};
  }
  __syncthreads();
  if (own_strip >= strips) return;
#pragma unroll 4
  for (int other = warps.begin; other < warps.end; ++other) {
    const float2 part = parts[other * kPairsInStrip + threadIdx.x];
    sums = {sums.x + part.x, sums.y + part.y};
  }
  output.write(product, own_row, before, sums.x, sums.y);
}

template <typename Reader>
cudaError_t launch_one_row(const Queue& queue, const ProductArgs& product,
                           const std::optional<PrologueArgs>& prologue) {
  constexpr int kRun = kRunTiles<Reader>;
  const WeightLayout& layout = product.layout;
  const int row_tiles = product.routes.tiles == nullptr ? 1 : product.routes.most_tiles;
  const int strips = ceil_div(product.outputs, kStripRows);
  const int runs = ceil_div(layout.tiles, kRun);
  const int most_strips = kOneRowThreads / kPairsInStrip;
  const int blocks = round_up(ceil_div(strips, most_strips), std::max(1, queue.multiprocessors / row_tiles));
  const int strips_a_block = ceil_div(strips, blocks);
  const int record_shift = std::bit_width(layout.tiles_per_record - 1U);
  const int stage_bytes = kRun * Reader::kCodeBytes + std::max(1, kRun >> record_shift) * layout.record_bytes;
  const int rings_at = runs * kRun * kTokenBytes;
  const int sums_at = rings_at + kOneRowWarps * kOneRowStages * stage_bytes;
  const int barriers_at = sums_at + (strips_a_block + kOneRowWarps) * kStripRows * sizeof(float);
  const OneRowArgs args = {.product = product,
                           .input = {Prologue(prologue.value_or(PrologueArgs{.input = product.input})),
                                     prologue.has_value(), layout.tiles * (kTileInputs / kChunk)},
                           .least_strips = strips / blocks,
                           .larger_blocks = static_cast<uint32_t>(strips % blocks),
                           .runs = runs,
                           .record_shift = record_shift,
                           .stage_bytes = stage_bytes,
                           .rings_at = rings_at,
                           .sums_at = sums_at,
                           .barriers_at = barriers_at};
  // Behind a small kernel two blocks could land on one multiprocessor, and take twice as long. Asking for over half of
  // the shared memory prevents that. A product that follows then finds room for just one block on each.
  const int least_bytes = queue.ends_in_one_row ? 0 : 114 * 1024;
  const int bytes = std::max<int>(least_bytes, barriers_at + kOneRowWarps * kOneRowStages * sizeof(uint64_t));
  const cudaError_t status =
      launch(queue, product_one_row<Reader>, dim3(blocks, row_tiles), kOneRowThreads, bytes, args);
  queue.ends_in_one_row = true;
  return status;
}

template <Element kElement>
cudaError_t launch_one_row_of(const Queue& queue, const ProductArgs& args,
                              const std::optional<PrologueArgs>& prologue) {
  return with_reader<kElement>(args.layout,
                               [&]<typename Reader>() { return launch_one_row<Reader>(queue, args, prologue); });
}

}  // namespace nybble::cuda
