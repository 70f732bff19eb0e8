#pragma once

// Hopper's product for two to eight tokens. As for a single token, each multiprocessor has one block of this kernel and
// one of the next, which is already loading weights.
//
// A block takes consecutive strips, two at a time. Each summing warp has its own runs of K, a ring for their weights,
// and slots for the tokens: a swizzled row of bf16 for each token and run. Two more warps add the warps' sums in order
// and write a strip each. A norm's gains are applied on the way into the slots, and its factor to the sums.

#include "backends/cuda/device/input_chunks.cuh"
#include "backends/cuda/device/product_io.cuh"
#include "backends/cuda/device/weight_runs.cuh"

namespace nybble::cuda {

struct SeveralRowsArgs {
  ProductArgs product;
  Prologue norm;  // whose input is set in any case
  RunLayout run;
  WarpShares shares;
  int least_strips;
  uint32_t larger_blocks;  // the first ones, which have one strip more
};

// One warp's share of the tokens.
template <typename Reader>
class TokenSlots {
 public:
  NYBBLE_DEVICE TokenSlots(const SeveralRowsArgs& args, uint8_t* own, Range runs, int lane)
      : args_(args), own_(own), runs_(runs), lane_(lane), gains_(load_gains(runs.begin * kRunChunks + lane)) {}

  // Once the last kernel has ended.
  NYBBLE_DEVICE void fill() {
    if (args_.norm.normalizes) return fill_through_norm();
#pragma unroll 1
    for (int slot = 0; slot < min(runs_.size(), args_.shares.slots); ++slot) fetch(runs_.begin + slot, slot);
  }

  // Where this lane reads operand B, for each half of the next run's first tile. Columns past the last token repeat it,
  // and are not written.
  NYBBLE_DEVICE uint2 wait_for_run() const {
    streams() ? wait_for_copies<1>() : wait_for_copies<0>();
    __syncwarp();
    const int token = min(lane_ % 8, args_.product.rows - 1);
    const uint32_t slot = shared_address(own_) + slot_at(slot_);
    return {slot + swizzled<kRowBytes>(token, lane_ / 8), slot + swizzled<kRowBytes>(token, 4 + lane_ / 8)};
  }

  NYBBLE_DEVICE void leave(int run, bool is_last_pass) {
    if (streams()) {
      const int next = run + 2 < runs_.end ? run + 2 : run + 2 - runs_.size();
      next < run&& is_last_pass ? commit_copies() : fetch(next, slot_);
    }
    slot_ = slot_ + 1 == min(runs_.size(), args_.shares.slots) ? 0 : slot_ + 1;
  }

 private:
  static constexpr int kRowBytes = kRunTiles<Reader> * kTokenBytes;
  static constexpr int kRunChunks = kRowBytes / 16;

  NYBBLE_DEVICE bool streams() const { return runs_.size() > args_.shares.slots; }
  NYBBLE_DEVICE int slot_at(int slot) const { return args_.shares.slots_at + slot * args_.product.rows * kRowBytes; }

  NYBBLE_DEVICE void fetch(int run, int slot) const {
    const int first = (run * kRunChunks + lane_ % kRunChunks) * kChunk;
    const int tokens = first < args_.product.layout.tiles * kTileInputs ? args_.product.rows : 0;
#pragma unroll 1
    for (int token = lane_ / kRunChunks; token < tokens; token += kWarp / kRunChunks) {
      copy_async(shared_address(own_) + slot_at(slot) + swizzled<kRowBytes>(token, lane_ % kRunChunks),
                 args_.product.input.row<uint16_t>(token) + first);
    }
    commit_copies();
  }

  NYBBLE_DEVICE Chunk load_gains(int chunk) const {
    const bool inside = args_.norm.normalizes && chunk * kChunk < args_.norm.input.columns;
    return inside ? load_floats(args_.norm.constants.gains + chunk * kChunk) : Chunk{};
  }

  NYBBLE_DEVICE void fill_through_norm() {
    constexpr int kAtOnce = 4;
    const Matrix& input = args_.norm.input;
    const int tokens = args_.product.rows;
    float own_squares = 0;  // of token `lane`
#pragma unroll 1
    for (int turn = 0; turn < runs_.size() * kRunChunks; turn += kWarp) {
      const int own = turn + lane_;
      const int chunk = runs_.begin * kRunChunks + own;
      const bool has_chunk = own < runs_.size() * kRunChunks;
      if (turn > 0) gains_ = load_gains(chunk);
#pragma unroll 1
      for (int first = 0; first < tokens; first += kAtOnce) {
        Chunk values[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const bool inside = has_chunk && chunk * kChunk < input.columns && first + i < tokens;
          values[i] = inside ? load_floats(input.row<float>(first + i) + chunk * kChunk) : Chunk{};
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const float squares = reduce_lanes(add_squares(values[i], 0), kWarp, Add());
          if (lane_ == first + i) own_squares += squares;
#pragma unroll
          for (int j = 0; j < kChunk; ++j) values[i].values[j] *= gains_.values[j];
          if (has_chunk && first + i < tokens) {
            *reinterpret_cast<uint4*>(own_ + slot_at(own / kRunChunks) +
                                      swizzled<kRowBytes>(first + i, own % kRunChunks)) = narrowed(values[i]);
          }
        }
      }
    }
    if (lane_ < kMostSeveralRows) reinterpret_cast<float*>(own_ + args_.shares.squares_at)[lane_] = own_squares;
  }

  const SeveralRowsArgs& args_;
  uint8_t* own_;
  Range runs_;
  int lane_;
  Chunk gains_;
  int slot_ = 0;
};

// The barriers between the summing warps and the two that finish their strips.
struct Handover {
  uint32_t filled;
  uint32_t emptied;
};

template <typename Reader>
NYBBLE_DEVICE void sum_strips(const SeveralRowsArgs& args, Range strips, uint8_t* own, Handover handover, int warp,
                              int lane) {
  constexpr int kRun = kRunTiles<Reader>;
  const WeightLayout& layout = args.product.layout;
  const WarpShares& shares = args.shares;
  const Range runs = {warp * args.run.runs / shares.warps, (warp + 1) * args.run.runs / shares.warps};
  const uint32_t barriers = shared_address(own) + shares.barriers_at;
  if (lane < shares.stages) init_barrier(barriers + lane * sizeof(uint64_t), 1);
  fence_for_async_units();
  __syncwarp();
  TokenSlots<Reader> tokens(args, own, runs, lane);

  const uint8_t* weights = args.product.weights + static_cast<size_t>(strips.begin) * layout.strip_bytes;
  int strip_ahead = 0;
  int run_ahead = runs.begin;
  const auto fetch = [&](int stage) {
    if (strip_ahead >= strips.size()) return;
    fetch_run<Reader>(layout, args.run, weights, strip_ahead * layout.strip_bytes, run_ahead * kRun,
                      shared_address(own) + stage * args.run.stage_bytes, barriers + stage * sizeof(uint64_t));
    if (strip_ahead % 2 == 0 && strip_ahead + 1 < strips.size()) {
      ++strip_ahead;
      return;
    }
    strip_ahead &= ~1;
    if (++run_ahead < runs.end) return;
    run_ahead = runs.begin;
    strip_ahead += kStripsAtOnce;
  };
#pragma unroll 1
  for (int stage = 0; stage < shares.stages; ++stage) fetch(stage);
  let_next_kernel_start_early(args.product);
  wait_for_last_kernel();
  tokens.fill();

  int stage = 0;
  uint32_t parity = 0;
#pragma unroll 1
  for (int first = 0; first < strips.size(); first += kStripsAtOnce) {
    const int count = min(kStripsAtOnce, strips.size() - first);
    // The two strips take turns as the first.
    float4 sums[kStripsAtOnce] = {};
#pragma unroll 1
    for (int run = runs.begin; run < runs.end; ++run) {
      const uint2 inputs_at = tokens.wait_for_run();
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        wait_for_phase(barriers + stage * sizeof(uint64_t), parity);
        float4 more = sums[0];
#pragma unroll
        for (int tile = 0; tile < kRun; ++tile) {
          const auto reader = read_tile<Reader>(layout, args.run, own + stage * args.run.stage_bytes, tile, tile, lane);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const uint4 inputs = load_matrices((half == 0 ? inputs_at.x : inputs_at.y) + tile * kTokenBytes);
            multiply_add(more, reader.operand(2 * half), inputs.x, inputs.y);
            multiply_add(more, reader.operand(2 * half + 1), inputs.z, inputs.w);
          }
          // Tiles past the last hold anything.
          if (tile == 0 || run * kRun + tile < layout.tiles) sums[0] = more;
        }
        __syncwarp();
        fetch(stage);
        if (++stage == shares.stages) {
          stage = 0;
          parity ^= 1;
        }
        if (count == kStripsAtOnce) {
          more = sums[0];
          sums[0] = sums[1];
          sums[1] = more;
        }
      }
      tokens.leave(run, first + count == strips.size());
    }
    wait_for_phase(handover.emptied, (first / kStripsAtOnce + 1) % 2);
#pragma unroll
    for (int i = 0; i < kStripsAtOnce; ++i) reinterpret_cast<float4*>(own + shares.sums_at)[i * kWarp + lane] = sums[i];
    __syncwarp();
    if (lane == 0) arrive(handover.filled);
  }
}

// Takes every other strip, from the first or the second on.
NYBBLE_DEVICE void finish_strips(const SeveralRowsArgs& args, Range strips, const uint8_t* shared, Handover handover,
                                 int which, int lane) {
  const ProductArgs& product = args.product;
  const WarpShares& shares = args.shares;
  const BlockWork work(product, kMostSeveralRows, 0, blockIdx.x);
  const int token = lane % 4 * 2;
  let_next_kernel_start_early(product);
#pragma unroll 1
  for (int first = strips.begin; first < strips.end; first += kStripsAtOnce) {
    const OutputPair output(product, work, first + which < strips.end ? first + which : product.outputs, lane);
    wait_for_last_kernel();
    float3 before[2] = {output.read(product, token), output.read(product, token + 1)};
    wait_for_phase(handover.filled, (first - strips.begin) / kStripsAtOnce % 2);
    float4 total = {};
    float2 squares = {};
#pragma unroll
    for (int warp = 0; warp < kMostSummingWarps; ++warp) {
      if (warp >= shares.warps) continue;
      const uint8_t* of_warp = shared + warp * shares.warp_bytes;
      total += reinterpret_cast<const float4*>(of_warp + shares.sums_at)[which * kWarp + lane];
      const float2 more = reinterpret_cast<const float2*>(of_warp + shares.squares_at)[lane % 4];
      squares = {squares.x + more.x, squares.y + more.y};
    }
    __syncwarp();
    if (lane == 0) arrive(handover.emptied);
    if (args.norm.normalizes) {
      before[0].x = inverse_root_mean(args.norm, squares.x);
      before[1].x = inverse_root_mean(args.norm, squares.y);
    }
    output.write(product, token, before[0], total.x, total.z);
    output.write(product, token + 1, before[1], total.y, total.w);
  }
}

template <typename Reader>
__global__ void __launch_bounds__((kMostSummingWarps + kStripsAtOnce) * kWarp, 2)
    product_several_rows(const __grid_constant__ SeveralRowsArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  // The shuffle tells the compiler that all lanes agree, which moves the addresses to uniform registers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int lane = threadIdx.x % kWarp;
  const WarpShares& shares = args.shares;
  const uint32_t barriers = shared_address(shared) + shares.warps * shares.warp_bytes;
  const Handover handover = {barriers, barriers + static_cast<uint32_t>(sizeof(uint64_t))};
  if (threadIdx.x == 0) {
    init_barrier(handover.filled, shares.warps);
    init_barrier(handover.emptied, kStripsAtOnce);
  }
  __syncthreads();
  const int first_strip = blockIdx.x * args.least_strips + min(blockIdx.x, args.larger_blocks);
  const Range strips = {first_strip, first_strip + args.least_strips + (blockIdx.x < args.larger_blocks ? 1 : 0)};
  if (warp < shares.warps)
    return sum_strips<Reader>(args, strips, shared + warp * shares.warp_bytes, handover, warp, lane);
  finish_strips(args, strips, shared, handover, warp - shares.warps, lane);
}

template <Element kElement>
cudaError_t launch_several_rows_of(const Queue& queue, const ProductArgs& product,
                                   const std::optional<PrologueArgs>& norm, const WarpShares& shares) {
  const int strips = ceil_div(product.outputs, kStripRows);
  const int blocks = std::min(strips, queue.multiprocessors);
  const SeveralRowsArgs args = {.product = product,
                                .norm = Prologue(norm.value_or(PrologueArgs{.input = product.input})),
                                .run = run_layout(product.layout),
                                .shares = shares,
                                .least_strips = strips / blocks,
                                .larger_blocks = static_cast<uint32_t>(strips % blocks)};
  return with_reader<kElement>(product.layout, [&]<typename Reader>() {
    return launch_streaming(queue, product_several_rows<Reader>, blocks, (shares.warps + kStripsAtOnce) * kWarp,
                            shares.block_bytes(), args);
  });
}

}  // namespace nybble::cuda
