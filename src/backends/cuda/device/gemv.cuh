#pragma once

// Hopper's GEMV, for a single token, which should keep memory busy from one kernel into the next.
//
// Each multiprocessor has one block of this kernel and one of the next, which is already loading weights. A block takes
// consecutive strips, cut into runs of about 2 KB, and each warp takes consecutive runs through a ring of its own that
// the copy engine fills. A stage is a run's codes and then its records. The input stays in shared memory.
//
// One token leaves the columns of operand B free, so columns 2t and 2t + 1 take the input of the run's tile t. One load
// of B then serves the whole run, and lane 4g + t keeps the sums of tile t. The sums are added in a fixed order.
//
// Batch invariance asks for the sums of the wgmma GEMM instead. Then a warp takes whole segments of a strip, and
// chains their products in the tensor cores, where mma.sync and wgmma give the same bits. Where strips are single
// segments and outnumber the warps, two warps may share one in relay: the later warp starts with the first runs, and
// the earlier one ends with the rest.

#include <algorithm>
#include <bit>
#include <type_traits>

#include "backends/cuda/device/gemv_input.cuh"
#include "backends/cuda/device/hopper.cuh"
#include "backends/cuda/device/prefetch.cuh"
#include "backends/cuda/device/weight_traits.cuh"

namespace nybble::cuda {

// A deeper ring only lengthens the queues in which the small loads of other kernels wait.
inline constexpr int kGemvStages = 2;
inline constexpr int kStagesInBlock = kGemvWarps * kGemvStages;
inline constexpr int kPairsInStrip = kStripRows / 2;

enum class Order { kFastest, kChains, kRelay };

template <typename Reader>
inline constexpr int kRunTiles = 2048 / Reader::kCodeBytes;  // divides kLeastSegmentTiles

struct GemvArgs {
  GemmArgs gemm;
  GemvInput::Args input;
  int least_strips;
  uint32_t larger_blocks;  // the first ones, which have one strip more
  int runs;                // in a strip
  int record_shift;        // from a tile to its record
  int stage_bytes;
  // For chains, which may leave warps idle. The others get their stages.
  Segments segments;
  int segments_a_warp;
  int stages;
  // In shared memory, after the input.
  int rings_at;
  int sums_at;
  int barriers_at;
  // Its own weights are all in the rings, so the next kernel's first loads can wait until it runs. Any earlier, they
  // would hold up the small kernel behind which this one prefetches.
  bool holds_next;
};

// A place among a block's strips.
template <typename Reader>
struct WeightRun {
  static constexpr int kTiles = kRunTiles<Reader>;

  template <Order kOrder>
  static NYBBLE_DEVICE WeightRun at_start(const GemvArgs& args, Range runs) {
    const int before = runs.begin % args.runs;
    if (kOrder != Order::kRelay) return {runs.begin / args.runs, before * kTiles};
    return {runs.begin / args.runs, 0, (args.runs - before) * kTiles, runs.size() - (args.runs - before)};
  }

  template <Order kOrder>
  NYBBLE_DEVICE void advance(const GemvArgs& args) {
    first += kTiles;
    if (first < (kOrder == Order::kRelay ? end : args.gemm.layout.tiles)) return;
    first = kOrder == Order::kRelay ? max(0, args.runs - later_runs) * kTiles : 0;
    end = args.runs * kTiles;
    later_runs -= args.runs;
    ++strip;
  }
  NYBBLE_DEVICE int tiles(const WeightLayout& layout) const { return min(kTiles, layout.tiles - first); }

  int strip;
  int first;
  // For a relay: where the warp leaves this strip, and what it has left then.
  int end = 0;
  int later_runs = 0;
};

template <typename Reader>
NYBBLE_DEVICE Reader read_tile(const GemvArgs& args, const uint8_t* stage, int tile, int of_record, int lane) {
  const WeightLayout& layout = args.gemm.layout;
  Reader reader;
  reader.load(stage + tile * Reader::kCodeBytes,
              stage + kRunTiles<Reader> * Reader::kCodeBytes + (of_record >> args.record_shift) * layout.record_bytes,
              layout.zero_points, lane);
  return reader;
}

// Operand B for the four steps of a tile.
class TileInputs {
 public:
  NYBBLE_DEVICE TileInputs(uint32_t input, int tile, int lane)
      : halves_{load_matrices(input + swizzled<kTokenBytes>(tile, lane / 8)),
                load_matrices(input + swizzled<kTokenBytes>(tile, 4 + lane / 8))} {}

  // Adds to the sums of rows 2g and 2g + 1.
  NYBBLE_DEVICE float2 multiply(float2 before, const auto& operand) const {
    float4 sums = {before.x, 0, before.y, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply_add(sums, operand(2 * half), halves_[half].x, halves_[half].y);
      multiply_add(sums, operand(2 * half + 1), halves_[half].z, halves_[half].w);
    }
    return {sums.x, sums.z};
  }

 private:
  uint4 halves_[2];
};

template <typename Reader>
NYBBLE_DEVICE float2 chain_run(const GemvArgs& args, const WeightRun<Reader>& run, const uint8_t* stage, uint32_t input,
                               int lane, float2 sums) {
#pragma unroll
  for (int tile = 0; tile < kRunTiles<Reader>; ++tile) {
    const Reader reader = read_tile<Reader>(args, stage, tile, tile, lane);
    const float2 more =
        TileInputs(input, run.first + tile, lane).multiply(sums, [&](int step) { return reader.operand(step); });
    if (tile == 0 || tile < run.tiles(args.gemm.layout)) sums = more;
  }
  return sums;
}

// The sums of rows 2g and 2g + 1 over tile t of a run. Tiles past the run's end hold anything, and give zeros.
template <typename Reader>
NYBBLE_DEVICE float2 multiply_run(const GemvArgs& args, const WeightRun<Reader>& run, const uint8_t* stage,
                                  uint32_t input, int lane) {
  constexpr int kRun = kRunTiles<Reader>;
  // A lane has one tile's sums, so it can apply that tile's scale and zero point to them, and not to every code.
  constexpr bool kScalesSums = std::is_same_v<Reader, TileReader<Element::kInt4, Scaling::kGroup64>>;
  const TileInputs inputs(input, run.first + lane % 8 / 2 % kRun, lane);
  float2 own = {};
#pragma unroll
  for (int tile = 0; tile < kRun; ++tile) {
    const Reader reader = read_tile<Reader>(args, stage, tile, tile, lane);
    const float2 sums =
        inputs.multiply({}, [&](int step) { return kScalesSums ? reader.codes(step) : reader.operand(step); });
    if (tile == 0 || tile == lane % 4) own = sums;
  }
  if constexpr (kScalesSums) {
    constexpr uint32_t kOnes = 0x3F803F80;
    const float total = inputs.multiply({}, [](int) { return uint4{kOnes, kOnes, kOnes, kOnes}; }).x;
    const Reader reader = read_tile<Reader>(args, stage, 0, lane % 4, lane);
    own = {reader.scaled_sum(own.x, total, 0), reader.scaled_sum(own.y, total, 1)};
  }
  return lane % 4 < run.tiles(args.gemm.layout) ? own : float2{};
}

// How a block's runs are shared out, and where the parts of a strip's sums meet in shared memory.
template <typename Reader, Order kOrder>
class RunShares {
 public:
  static constexpr bool kChains = kOrder == Order::kChains;

  NYBBLE_DEVICE RunShares(const GemvArgs& args, int strips)
      : args_(args), all_(strips * args.runs), runs_a_warp_(max(1, ceil_div(all_, kGemvWarps))) {}

  NYBBLE_DEVICE int first_run(int warp) const {
    if (!kChains) return min(all_, warp * runs_a_warp_);
    const int segment = warp * args_.segments_a_warp;
    const int count = args_.segments.count;
    return min(all_, segment / count * args_.runs + args_.segments.starts[segment % count] / kRunTiles<Reader>);
  }

  // A warp's parts are consecutive. No two have the same strip + warp.
  NYBBLE_DEVICE int first_part(int warp) const {
    return kChains ? warp * args_.segments_a_warp : first_run(warp) / args_.runs + (kOrder == Order::kRelay ? 0 : warp);
  }

  NYBBLE_DEVICE Range parts_of(int strip) const {
    if (kOrder != Order::kFastest) return {strip * args_.segments.count, (strip + 1) * args_.segments.count};
    return {strip + strip * args_.runs / runs_a_warp_, strip + ((strip + 1) * args_.runs - 1) / runs_a_warp_ + 1};
  }

  // The tile before which a part ends, unless the warp's runs do first.
  NYBBLE_DEVICE int end_of(int part) const {
    return kChains ? args_.segments.starts[part % args_.segments.count + 1] : args_.gemm.layout.tiles;
  }

 private:
  const GemvArgs& args_;
  int all_;
  int runs_a_warp_;
};

template <typename Reader, Order kOrder, typename Input = GemvInput>
__global__ void __launch_bounds__(kGemvThreads, 2) gemv(const __grid_constant__ GemvArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  const GemmArgs& gemm = args.gemm;
  const WeightLayout& layout = gemm.layout;
  // The shuffle tells the compiler that all lanes agree, which moves the addresses to uniform registers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int lane = threadIdx.x % kWarp;
  const int stages = kOrder == Order::kChains ? args.stages : kGemvStages;
  const uint32_t barriers = shared_address(shared) + args.barriers_at + warp * stages * sizeof(uint64_t);
  if (lane < stages) init_barrier(barriers + lane * sizeof(uint64_t), 1);
  fence_for_async_units();
  __syncwarp();

  // A single token's pairs are in the order of their tiles.
  const int row = blockIdx.y;
  Input input(args.input, shared, warp, BlockWork::input_row(gemm, row));
  const int first_strip = blockIdx.x * args.least_strips + min(blockIdx.x, args.larger_blocks);
  const int strips = args.least_strips + (blockIdx.x < args.larger_blocks ? 1 : 0);
  const RunShares<Reader, kOrder> shares(args, strips);
  const Range runs = {shares.first_run(warp), shares.first_run(warp + 1)};
  auto run = WeightRun<Reader>::template at_start<kOrder>(args, runs);
  WeightRun<Reader> ahead = run;
  const uint8_t* ring = shared + args.rings_at + warp * stages * args.stage_bytes;
  const bool waits_for_routes = gemm.routes.tiles != nullptr && !gemm.routes_are_old;
  if (kOrder != Order::kRelay && waits_for_routes) prefetch_while_waiting(gemm.prefetch, warp);
  const BlockWork work(gemm, 1, row, blockIdx.x);
  if (work.rows == 0) return wait_for_last_kernel();
  if (waits_for_routes) input.load();
  const uint8_t* weights = work.strip_at(gemm, first_strip);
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
    ahead.template advance<kOrder>(args);
  };
#pragma unroll 1
  for (int stage = 0; stage < min(stages, runs.size()); ++stage) fetch(stage);

  // Each thread finishes a pair of outputs, from the warps that had a part of its strip.
  const int own_strip = threadIdx.x / kPairsInStrip;
  const int own_row = own_strip < strips ? row : gemm.rows;
  const OutputPair output(gemm, work, own_strip < strips ? first_strip + own_strip : gemm.outputs,
                          threadIdx.x % kPairsInStrip * 4);
  const Range own_parts = own_strip < strips ? shares.parts_of(own_strip) : Range{};
  int part = shares.first_part(warp);
  int part_end = shares.end_of(part);
  // The next kernel starts before the last has ended, unless that makes routes, which the next would take for old.
  if (gemm.routes_are_old && !gemm.is_beside_next && !args.holds_next) let_next_kernel_start();
  if (!waits_for_routes) prefetch_while_waiting(gemm.prefetch, warp);
  if (!gemm.routes_are_old || gemm.is_beside_next || args.holds_next) wait_for_last_kernel();
  let_next_kernel_start();
  if (!gemm.is_beside_last) wait_for_last_kernel();
  if (!waits_for_routes) input.load();
  float3 before = output.read(gemm, own_row);
  before.x *= input.finish();

  auto* parts = reinterpret_cast<float2*>(shared + args.sums_at);
  float2 sums = {};
  int stage = 0;
  uint32_t parity = 0;
#pragma unroll 1
  for (int left = runs.size(); left > 0; --left) {
    wait_for_phase(barriers + stage * sizeof(uint64_t), parity);
    if constexpr (kOrder != Order::kFastest) {
      sums = chain_run(args, run, ring + stage * args.stage_bytes, shared_address(shared), lane, sums);
    } else {
      const float2 more = multiply_run(args, run, ring + stage * args.stage_bytes, shared_address(shared), lane);
      sums = {sums.x + more.x, sums.y + more.y};
    }
    __syncwarp();
    if (left > stages) fetch(stage);
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
    const bool goes_on = run.first + kRunTiles<Reader> < (kOrder == Order::kRelay ? run.end : part_end) && left > 1;
    const bool hands_over = kOrder == Order::kRelay && run.end < args.gemm.layout.tiles;
    run.template advance<kOrder>(args);
    if (goes_on) continue;
    if (kOrder == Order::kFastest) sums = {reduce_lanes(sums.x, 4, Add()), reduce_lanes(sums.y, 4, Add())};
    if (lane % 4 == 0) parts[part * kPairsInStrip + lane / 4] = sums;
    sums = {};
    part_end = shares.end_of(++part);
    if (hands_over) asm volatile("bar.arrive %0, 64;" ::"r"(warp) : "memory");
    if (kOrder == Order::kRelay && left > 1 && run.first > 0) {
      asm volatile("bar.sync %0, 64;" ::"r"(warp + 1) : "memory");
      sums = parts[part * kPairsInStrip + lane / 4];
      __syncwarp();
    }
  }
  __syncthreads();
  // The next kernel waits for this one alone, which therefore may not end before the last.
  if (gemm.is_beside_last && blockIdx.x == 0 && threadIdx.x == kGemvThreads - 1) wait_for_last_kernel();
  if (own_strip >= strips) return;
#pragma unroll 4
  for (int other = own_parts.begin; other < own_parts.end; ++other) {
    const float2 more = parts[other * kPairsInStrip + threadIdx.x % kPairsInStrip];
    sums = {add_flushing(sums.x, more.x), add_flushing(sums.y, more.y)};
  }
  output.write(gemm, own_row, before, sums.x, sums.y);
}

template <typename Reader>
cudaError_t launch_gemv(const Queue& queue, const GemmArgs& gemm, const std::optional<PrologueArgs>& prologue,
                        const Segments& segments) {
  constexpr int kRun = kRunTiles<Reader>;
  const WeightLayout& layout = gemm.layout;
  const int row_tiles = gemm.routes.tiles == nullptr ? 1 : gemm.routes.max_tiles;
  const int strips = ceil_div(gemm.outputs, kStripRows);
  const int runs = ceil_div(layout.tiles, kRun);
  const int max_strips = kGemvThreads / kPairsInStrip;
  const int spread = round_up(ceil_div(strips, max_strips), std::max(1, queue.multiprocessors / row_tiles));
  const int blocks = gemm.is_beside_last ? std::min(spread, strips) : spread;
  const int strips_a_block = ceil_div(strips, blocks);
  const int record_shift = std::bit_width(layout.tiles_per_record - 1U);
  const int stage_bytes = kRun * Reader::kCodeBytes + std::max(1, kRun >> record_shift) * layout.record_bytes;
  const bool relays = queue.batch_invariant && segments.count == 1 && strips / blocks >= kGemvWarps;
  const bool chains = queue.batch_invariant && !relays;
  const int parts = chains ? strips_a_block * segments.count : strips_a_block + kGemvWarps;
  const int segments_a_warp = ceil_div(parts, kGemvWarps);
  const int stages = chains ? kStagesInBlock / ceil_div(parts, segments_a_warp) : kGemvStages;
  const int rings_at = runs * kRun * kTokenBytes;
  const int sums_at = rings_at + kStagesInBlock * stage_bytes;
  const int barriers_at = sums_at + parts * kStripRows * sizeof(float);
  const GemvArgs args = {.gemm = gemm,
                         .input = {Prologue(prologue.value_or(PrologueArgs{.input = gemm.input})), prologue.has_value(),
                                   layout.tiles * (kTileInputs / kChunk)},
                         .least_strips = strips / blocks,
                         .larger_blocks = static_cast<uint32_t>(strips % blocks),
                         .runs = runs,
                         .record_shift = record_shift,
                         .stage_bytes = stage_bytes,
                         .segments = segments,
                         .segments_a_warp = segments_a_warp,
                         .stages = stages,
                         .rings_at = rings_at,
                         .sums_at = sums_at,
                         .barriers_at = barriers_at,
                         .holds_next = gemm.prefetch.bytes > 0 && strips_a_block * runs <= kStagesInBlock};
  // Behind a small kernel two blocks could land on one multiprocessor, and take twice as long. Behind a GEMM
  // that has kept them apart, there is room for just one block on each anyway. If that left gaps, a small layer
  // would still rather start early.
  const bool is_large = gemm.member_bytes > 32'000'000 && row_tiles == 1;
  const int least_bytes = queue.ends_in_gemv && !(queue.leaves_gaps && is_large) ? 0 : kLoneBlockBytes;
  const int bytes = std::max<int>(least_bytes, barriers_at + kGemvWarps * stages * sizeof(uint64_t));
  auto* fastest =
      LeanInput::takes(args.input) ? gemv<Reader, Order::kFastest, LeanInput> : gemv<Reader, Order::kFastest>;
  auto* kernel = chains ? gemv<Reader, Order::kChains> : fastest;
  const cudaError_t status =
      launch(queue, relays ? gemv<Reader, Order::kRelay> : kernel, dim3(blocks, row_tiles), kGemvThreads, bytes, args);
  queue.ends_in_gemv = blocks == spread;
  queue.leaves_gaps = blocks * row_tiles % queue.multiprocessors != 0;
  return status;
}

template <Element kElement>
cudaError_t launch_gemv_of(const Queue& queue, const GemmArgs& args, const std::optional<PrologueArgs>& prologue,
                           const Segments& segments) {
  return with_reader<kElement>(args.layout,
                               [&]<typename Reader>() { return launch_gemv<Reader>(queue, args, prologue, segments); });
}

}  // namespace nybble::cuda
