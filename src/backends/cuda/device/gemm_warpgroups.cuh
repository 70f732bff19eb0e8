#pragma once

// The GEMM on Hopper's wgmma, for more than a few rows.
//
// A block stays on its multiprocessor and takes tile after tile of the output. One warpgroup fills a ring in shared
// memory. A stage is 64 inputs, or 128 of a byte each: a swizzled row for each token, the codes of each strip, then
// their records and any scales of the tokens. TMA brings all, but for the scattered rows of an expert. In the
// other two warpgroups each warp decodes kStrips neighbouring strips into operand A, one step ahead of the tensor
// cores. An expert with eight rows or fewer is bound by that decoding. No bit depends on the tile.

#include <type_traits>

#include "backends/cuda/device/byte_readers.cuh"
#include "backends/cuda/device/ring.cuh"
#include "backends/cuda/device/warpgroup_outputs.cuh"
#include "backends/cuda/device/weight_traits.cuh"
#include "backends/cuda/device/wgmma.cuh"
#include "backends/cuda/warpgroup_args.h"
#include "backends/cuda/warpgroup_tiles.h"

namespace nybble::cuda {

template <typename TileReaderType, int kOutputs, int kRows>
struct Warpgroups {
  using Reader = TileReaderType;
  static constexpr int kWarps = 8;  // that multiply
  static constexpr int kTokens = kRows;
  static constexpr int kBlockStrips = kOutputs / kStripRows;
  static constexpr int kStrips = kBlockStrips / kWarps;
  static constexpr int kBlocks = blocks_a_multiprocessor({kOutputs, kRows}, Reader::kOperand != Element::kBF16);
  // Registers a thread, once the warpgroup that copies has given up those that it does not need.
  static constexpr int kCopyingRegisters = 40;
  static constexpr int kMultiplyingRegisters = kBlocks == 1 ? 232 : 96;
  // wgmmas that are issued together: enough to outlast their latency, if two groups of operands fit the registers.
  static constexpr int kGroup = kTokens > 160 ? 1 : (kTokens > 128 ? 2 : (kTokens == 64 ? 4 * kStrips : 4));

  static constexpr bool kFolds = Reader::kOperand == Element::kE5M2;
  static constexpr bool kScalesSteps = std::is_same_v<Reader, BlockByteReader>;
  static constexpr int kTokenScaleBytes = kScalesSteps ? kTokens * sizeof(float) : 0;
  static constexpr int kCodesAt = kTokens * kTokenBytes;
  static constexpr int kRecordsAt = kCodesAt + kBlockStrips * Reader::kCodeBytes;
  static constexpr int kTokenScalesAt = kRecordsAt + kBlockStrips * Reader::kRecordBytes;
  static constexpr int kStageBytes = round_up(kTokenScalesAt + kTokenScaleBytes, 1024);

  // After the ring come each warp's table for its outputs, and then the barriers.
  static constexpr int kWarpBytes = sizeof(OutputTable<kStrips, kTokens>);
  static constexpr int kMaxStages = 12;
  static constexpr int kTailBytes = kWarps * kWarpBytes + 16 * (kMaxStages + 1);
  static constexpr int kStages = std::min(kMaxStages, ((228 / kBlocks - 1) * 1024 - kTailBytes) / kStageBytes);
  static constexpr int kRingBytes = kStages * kStageBytes;
  static constexpr int kBarriersAt = kRingBytes + kWarps * kWarpBytes;
  static_assert(kStages >= 2);

  // One warp asks for small stages more slowly than they are used, so teams take turns. A team's next step may be
  // 2 * teams - 1 further on, and must lie within one lap of the ring, since a wait knows only the lap's parity.
  static constexpr int kMaxTeams = kStages >= 7 ? 4 : (kStages >= 3 ? 2 : 1);
  static constexpr int kGatherers = std::clamp(kTokens, kWarpgroup / kMaxTeams, kWarpgroup);  // a team, for experts

  // In a cluster the ring ends up holding every block's sums for this block's share of the tokens, which go by eights.
  static constexpr bool kSplits = kTokens <= kMaxClusterRows;
  static constexpr int kMaxEights = std::max(round_up(kTokens / 8, kMaxSegments - 1), int{kMaxSegments});
  static_assert(!kSplits || kMaxEights * 8 * kOutputs * sizeof(float) <= kRingBytes);
  static constexpr int kSplitBarrierAt = kBarriersAt + 16 * kMaxStages;

  using AllSums = float4[kStrips][kTokens / 8];
};

// Tiles are numbered so that those in work at one time share most of their tokens and weights in the L2 cache.
NYBBLE_DEVICE BlockWork work_of(const WarpgroupArgs& args, int item, int max_rows) {
  const int first = item / (args.band * args.weight_blocks) * args.band;
  const int band = min(args.band, args.row_tiles - first);
  const int place = item - first * args.weight_blocks;
  return {args.gemm, max_rows, first + place % band, place / band};
}

// blockIdx.y counts the blocks of a cluster.
NYBBLE_DEVICE Range own_segments(const WarpgroupArgs& args) {
  const int first = blockIdx.y;
  return {first, args.cut.in_clusters ? first + 1 : args.cut.segments.count};
}

NYBBLE_DEVICE Range steps_of(const WarpgroupArgs& args, Range segments) {
  return {args.cut.segments.starts[segments.begin], args.cut.segments.starts[segments.end]};
}

// Asks for the weights of a stage, and has its barrier wait for `other_bytes` too.
template <typename Shape>
NYBBLE_DEVICE void fetch_weights(const WarpgroupArgs& args, int strip, int step, const RingCursor<Shape>& to,
                                 int other_bytes) {
  using Reader = typename Shape::Reader;
  arrive_expecting(to.filled(), Shape::kBlockStrips * (Reader::kCodeBytes + args.record_bytes) + other_bytes);
  copy_box(to.data() + Shape::kCodesAt, args.codes, step * (Reader::kCodeBytes / kWeightMapUnit), strip, to.filled(),
           args.reads_weights_once ? first_to_leave() : leaving_as_usual());
  if constexpr (Reader::kRecordBytes > 0) {
    const uint32_t record = __umulhi(2 * step + 1, args.records_a_half_step);
    copy_box(to.data() + Shape::kRecordsAt, args.records, record * args.record_bytes / kWeightMapUnit, strip,
             to.filled());
  }
}

// Every team of the warpgroup does this for its share of the steps. For a single layer a team is one warp.
template <bool kRouted, typename Shape>
NYBBLE_DEVICE void fill_ring(const WarpgroupArgs& args, RingCursor<Shape> ring, int team, bool in_first_warp) {
  constexpr int kTeams = kRouted ? kWarpgroup / Shape::kGatherers : Shape::kMaxTeams;
  constexpr int kCopiedTokenBytes = kRouted ? 0 : Shape::kCodesAt + Shape::kTokenScaleBytes;
  const GemmArgs& gemm = args.gemm;
  const Range steps = steps_of(args, own_segments(args));
  const auto leads = [&] { return in_first_warp && is_elected(); };
  const auto strip_of = [&](const BlockWork& work) {
    return work.member * ceil_div(gemm.outputs, kStripRows) + work.weight_block * Shape::kBlockStrips;
  };

  int early = 0;  // the team's stages whose weights were asked for while the last kernel ran
  if (const BlockWork work = work_of(args, blockIdx.x, Shape::kTokens); work.rows > 0) {
#pragma unroll 1
    for (int stage = team; stage < min(Shape::kStages, steps.size()); stage += kTeams, ++early) {
      if (leads())
        fetch_weights<Shape>(args, strip_of(work), steps.begin + stage, {ring.base, stage}, kCopiedTokenBytes);
    }
  }
  wait_for_last_kernel();

  constexpr int kRowsAtOnce = Shape::kGatherers / 8;
  const int own_row = threadIdx.x / 8 % kRowsAtOnce;
  for (int item = blockIdx.x; item < args.row_tiles * args.weight_blocks; item += gridDim.x) {
    const BlockWork work = work_of(args, item, Shape::kTokens);
    if (work.rows == 0) continue;
    const int strip = strip_of(work);
    const int first_row = kRouted ? 0 : work.output_row(gemm, 0);
    uint32_t inputs_at[Shape::kTokens / kRowsAtOnce];
#pragma unroll
    for (int i = 0; kRouted && i < Shape::kTokens / kRowsAtOnce; ++i)
      inputs_at[i] = work.input_at(gemm, own_row + i * kRowsAtOnce) + threadIdx.x % 8;
    const int own_token = threadIdx.x % Shape::kGatherers;
    const int own_scale =
        kRouted && Shape::kScalesSteps ? BlockWork::input_row(gemm, work.output_row(gemm, own_token)) : 0;
    RingCursor<Shape> to = ring.after(team);
#pragma unroll 1
    for (int step = steps.begin + team; step < steps.end; step += kTeams, to.advance(kTeams)) {
      if (early > 0) {
        --early;
      } else {
        to.wait_until_emptied();
        if (leads()) fetch_weights(args, strip, step, to, kCopiedTokenBytes);
      }
      const float* scales = gemm.group_scales + step * gemm.group_scales_stride;
      if constexpr (kRouted) {
        // The places of tokens past the last keep what they held. Their sums are not written.
#pragma unroll
        for (int i = 0; i < Shape::kTokens / kRowsAtOnce; ++i) {
          const int rows = i * kRowsAtOnce;
          if (own_row + rows < work.rows) {
            copy_async(
                to.data() + swizzled<kTokenBytes>(own_row + rows % 8, threadIdx.x % 8) + rows / 8 * 8 * kTokenBytes,
                static_cast<const uint4*>(gemm.input.data) + (inputs_at[i] + step * 8));
          }
        }
        if (Shape::kScalesSteps && own_token < work.rows)
          copy_word_async(to.data() + Shape::kTokenScalesAt + own_token * sizeof(float), scales + own_scale);
        arrive_after_copies(to.filled());
      } else if (leads()) {
        copy_box(to.data(), args.tokens, step * kTileInputs, first_row, to.filled());
        if constexpr (Shape::kScalesSteps)
          copy_bulk(to.data() + Shape::kTokenScalesAt, scales + first_row, Shape::kTokenScaleBytes, to.filled());
      }
    }
    ring = ring.after(steps.size());
  }
  commit_copies();
  wait_for_copies<0>();
}

template <typename Shape>
NYBBLE_DEVICE typename Shape::Reader read_strip(const WarpgroupArgs& args, const uint8_t* stage, int strip, int lane) {
  typename Shape::Reader reader;
  reader.load(stage + Shape::kCodesAt + strip * Shape::Reader::kCodeBytes,
              stage + Shape::kRecordsAt + strip * args.record_bytes, args.gemm.layout.zero_points, lane);
  return reader;
}

// bf16 and int8 keep their sums in the tensor cores, which never run dry.
template <typename Shape, typename Four>
NYBBLE_DEVICE void multiply_in_place(const WarpgroupArgs& args, RingCursor<Shape>& ring, int steps, int warp, int lane,
                                     Four (&sums)[Shape::kStrips][Shape::kTokens / 8]) {
  using Reader = typename Shape::Reader;
  constexpr int kStrips = Shape::kStrips;
  pin(sums);
  uint32_t last_stage = 0;
  // The compiler does not keep a load out of the registers that a wgmma of the loop's last turn still reads. So a
  // turn has two groups or more, and codes that are operands already are loaded with their group.
  const auto multiply_stage = [&] {
    ring.wait_until_filled();
    Reader readers[kStrips];
#pragma unroll
    for (int first = 0; first < 4 * kStrips; first += Shape::kGroup) {
#pragma unroll
      for (int i = 0; i < kStrips && (first == 0 || Reader::kCodeBytes == tile_bytes(Element::kBF16)); ++i)
        readers[i] = read_strip<Shape>(args, ring.bytes(), warp * kStrips + i, lane);
      uint4 weights[Shape::kGroup];
#pragma unroll
      for (int i = first; i < first + Shape::kGroup; ++i)
        weights[i - first] = readers[i % kStrips].operand(i / kStrips);
      pin(weights);
      wgmma_fence();
#pragma unroll
      for (int i = first; i < first + Shape::kGroup; ++i)
        multiply_add_async<Reader::kOperand>(sums[i % kStrips], weights[i - first],
                                             swizzled_rows(ring.data()) + i / kStrips * 2);
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0 && last_stage != 0 && lane == 0) arrive(last_stage);
    }
    last_stage = ring.emptied();
    ring.advance();
  };
#pragma unroll 1
  for (int left = steps; left > 0; --left) {
    multiply_stage();
    if constexpr (Shape::kGroup == 4 * kStrips) {
      if (--left == 0) break;
      multiply_stage();
    }
  }
  wgmma_wait<0>();
  pin(sums);
  if (lane == 0) arrive(last_stage);
}

// For eight tokens or fewer, mma.sync gives the same bits in fewer instructions, and no warp waits for another.
template <typename Shape>
NYBBLE_DEVICE void multiply_by_warps(const WarpgroupArgs& args, RingCursor<Shape>& ring, int steps, int warp, int lane,
                                     typename Shape::AllSums& sums) {
#pragma unroll 1
  for (int left = steps; left > 0; --left, ring.advance()) {
    ring.wait_until_filled();
    typename Shape::Reader readers[Shape::kStrips];
#pragma unroll
    for (int i = 0; i < Shape::kStrips; ++i)
      readers[i] = read_strip<Shape>(args, ring.bytes(), warp * Shape::kStrips + i, lane);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 tokens = load_matrices(ring.data() + swizzled<kTokenBytes>(lane % 8, 4 * half + lane / 8));
#pragma unroll
      for (int i = 0; i < Shape::kStrips; ++i) {
        multiply_add(sums[i][0], readers[i].operand(2 * half), tokens.x, tokens.y);
        multiply_add(sums[i][0], readers[i].operand(2 * half + 1), tokens.z, tokens.w);
      }
    }
    __syncwarp();
    if (lane == 0) arrive(ring.emptied());
  }
}

// Adds one stage's sums of a strip to the whole.
template <typename Shape>
NYBBLE_DEVICE void widen(const uint8_t* stage, int strip, int lane, const float4 (&parts)[Shape::kTokens / 8],
                         float4 (&sums)[Shape::kTokens / 8]) {
  using Reader = typename Shape::Reader;
  float2 of_rows = {Reader::kSumFactor, Reader::kSumFactor};
  if constexpr (Shape::kScalesSteps)
    of_rows = Reader::row_scales(stage + Shape::kRecordsAt + strip * Reader::kRecordBytes, lane);
#pragma unroll
  for (int i = 0; i < Shape::kTokens / 8; ++i) {
    const float2 of_tokens = Shape::kScalesSteps
                                 ? reinterpret_cast<const float2*>(stage + Shape::kTokenScalesAt)[4 * i + lane % 4]
                                 : float2{1, 1};
    add_scaled(sums[i], parts[i], of_rows, of_tokens);
  }
}

// FP8 sums keep only 14 bits, so they move to fp32 after every stage. A warpgroup widens a strip while the other has
// the tensor cores. E4M3 codes are operands as they are. MXFP4 is folded an operand at a time, while the last one is
// multiplied, and takes long enough that the warpgroups gain from taking turns.
template <typename Shape>
NYBBLE_DEVICE void multiply_and_widen(const WarpgroupArgs& args, RingCursor<Shape>& ring, int steps, int warp, int lane,
                                      typename Shape::AllSums& sums) {
  using Reader = typename Shape::Reader;
  const auto read = [&](int strip) {
    return read_strip<Shape>(args, ring.bytes(), warp * Shape::kStrips + strip, lane);
  };
  const Turns<2> turns{warp / 4, Shape::kFolds};
  ring.wait_until_filled();
  Reader reader = read(0);
  uint4 weights[4] = {reader.operand(0)};
#pragma unroll 1
  for (int left = steps; left > 0; --left) {
    const RingCursor<Shape> stage = ring;
#pragma unroll
    for (int i = 0; i < Shape::kStrips; ++i) {
      const bool ends_stage = i == Shape::kStrips - 1;
      float4 parts[Shape::kTokens / 8];
#pragma unroll
      for (int step = 0; step < (Shape::kFolds ? 1 : 4); ++step) {
        if (step > 0) weights[step] = reader.operand(step);
        pin(weights[step]);
      }
      turns.wait();
      wgmma_fence();
      multiply_add_async<Reader::kOperand, Sums::kAnew>(parts, weights[0], swizzled_rows(stage.data()));
#pragma unroll
      for (int step = 1; step < 4; ++step) {
        if constexpr (Shape::kFolds) {
          weights[step] = reader.operand(step);
          pin(weights[step]);
          wgmma_fence();
        }
        multiply_add_async<Reader::kOperand>(parts, weights[step], swizzled_rows(stage.data()) + 2 * step);
      }
      wgmma_commit();
      turns.pass();
      if (ends_stage && left > 1) {
        ring.advance();
        ring.wait_until_filled();
      }
      if (Shape::kFolds) reader = read(ends_stage ? 0 : i + 1);
      wgmma_wait<0>();
      pin(parts);
      pin(weights);
      if (!Shape::kFolds) reader = read(ends_stage ? 0 : i + 1);
      weights[0] = reader.operand(0);
      widen<Shape>(stage.bytes(), warp * Shape::kStrips + i, lane, parts, sums[i]);
      pin(sums[i]);
      if (Shape::kScalesSteps) __syncwarp();
      if (ends_stage && lane == 0) arrive(stage.emptied());
    }
  }
  ring.advance();
}

template <typename Shape>
NYBBLE_DEVICE void multiply(const WarpgroupArgs& args, RingCursor<Shape>& ring, int steps, int tokens, int warp,
                            int lane, typename Shape::AllSums& sums) {
  if constexpr (Shape::Reader::kOperand == Element::kBF16) {
    if constexpr (Shape::kTokens == 16) {
      if (tokens <= 8) return multiply_by_warps(args, ring, steps, warp, lane, sums);
    }
    multiply_in_place(args, ring, steps, warp, lane, sums);
  } else if constexpr (Shape::Reader::kOperand == Element::kInt8) {
    int4 exact[Shape::kStrips][Shape::kTokens / 8] = {};
    multiply_in_place(args, ring, steps, warp, lane, exact);
#pragma unroll
    for (int i = 0; i < Shape::kStrips * Shape::kTokens / 8; ++i) {
      const int4& sum = exact[i % Shape::kStrips][i / Shape::kStrips];
      sums[i % Shape::kStrips][i / Shape::kStrips] = make_float4(sum.x, sum.y, sum.z, sum.w);
    }
  } else {
    multiply_and_widen(args, ring, steps, warp, lane, sums);
  }
}

// Registers hold one set of sums, so those of a block's earlier segments wait in the L2 cache. Only their own thread
// adds to them, which fixes the order.
template <typename Shape>
NYBBLE_DEVICE void multiply_segments(const WarpgroupArgs& args, RingCursor<Shape>& ring, int tokens, int warp, int lane,
                                     typename Shape::AllSums& sums) {
  const auto for_each_sum = [&](const auto& action) {
    constexpr int kSums = Shape::kStrips * Shape::kTokens / 8;
    float4* parked = args.parked_sums + ((blockIdx.x * Shape::kWarps + warp) * kSums * kWarp + lane);
#pragma unroll
    for (int i = 0; i < kSums; ++i) action(sums[i % Shape::kStrips][i / Shape::kStrips], parked + i * kWarp);
  };
  const Range segments = own_segments(args);
#pragma unroll 1
  for (int segment = segments.begin;; ++segment) {
    for_each_sum([](float4& sum, float4*) { sum = {}; });
    multiply(args, ring, steps_of(args, {segment, segment + 1}).size(), tokens, warp, lane, sums);
    if (segment + 1 == segments.end) break;
    if (segment == 0) {
      for_each_sum([](const float4& sum, float4* parked) { __stcg(parked, sum); });
    } else {
      for_each_sum([](const float4& sum, float4* parked) { add_in_memory(parked, sum); });
    }
  }
  if (segments.size() > 1) for_each_sum([](float4& sum, float4* parked) { sum = add_flushing(__ldcg(parked), sum); });
}

template <typename Shape>
__global__ void __launch_bounds__(3 * kWarpgroup, Shape::kBlocks)
    gemm_warpgroups(const __grid_constant__ WarpgroupArgs args) {
  extern __shared__ __align__(1024) uint8_t ring_memory[];
  const GemmArgs& gemm = args.gemm;
  if (gridDim.y > 1) WarpOutputs<Shape>::prepare_for_splits(ring_memory);
  auto ring =
      RingCursor<Shape>::start(ring_memory, gemm.routes.tiles == nullptr ? 1 : 1 + Shape::kGatherers, Shape::kWarps);

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - kWarpgroup / kWarp;
  if (warp < 0) {
    shrink_registers<Shape::kCopyingRegisters>();
    constexpr int kTeamWarps = Shape::kGatherers / kWarp;
    const int own = warp + kWarpgroup / kWarp;
    if (gemm.routes.tiles != nullptr) {
      fill_ring<true>(args, ring, own / kTeamWarps, own % kTeamWarps == 0);
    } else if (own < Shape::kMaxTeams) {
      fill_ring<false>(args, ring, own, true);
    }
    __syncwarp();
    if (gridDim.y > 1) meet_cluster();
  } else {
    grow_registers<Shape::kMultiplyingRegisters>();
    const int lane = threadIdx.x % kWarp;
    Turns<2>{warp / 4, Shape::kFolds}.start();
    wait_for_last_kernel();
    let_next_kernel_start();
    for (int item = blockIdx.x; item < args.row_tiles * args.weight_blocks; item += gridDim.x) {
      const BlockWork work = work_of(args, item, Shape::kTokens);
      if (work.rows == 0) continue;
      const WarpOutputs<Shape> outputs(gemm, work, ring_memory, warp, lane);
      typename Shape::AllSums sums;
      multiply_segments(args, ring, __shfl_sync(kAllLanes, work.rows, 0), warp, lane, sums);
      if (Shape::kSplits && gridDim.y > 1) {
        outputs.add_splits_and_write(gemm, sums, ring_memory, warp * kWarp + lane);
      } else {
        outputs.write(gemm, sums);
      }
    }
  }
}

template <typename Reader, size_t kIndex = 0>
cudaError_t launch_tile(const Queue& queue, const WarpgroupArgs& args) {
  if constexpr (kIndex == kWarpgroupTiles.size()) {
    return cudaErrorInvalidValue;
  } else if constexpr (Reader::kOperand != Element::kBF16 && Reader::kOperand != Element::kInt8 &&
                       kWarpgroupTiles[kIndex].rows > kMaxByteRows) {
    return launch_tile<Reader, kIndex + 1>(queue, args);
  } else {
    constexpr Tile kTile = kWarpgroupTiles[kIndex];
    if (args.cut.tile != kTile) return launch_tile<Reader, kIndex + 1>(queue, args);
    using Shape = Warpgroups<Reader, kTile.outputs, kTile.rows>;
    // A cluster takes one tile only, since its sums overwrite the ring.
    const int items = args.row_tiles * args.weight_blocks;
    const int splits = args.cut.in_clusters ? args.cut.segments.count : 1;
    const int blocks = splits > 1 ? items : std::min(items, Shape::kBlocks * queue.multiprocessors);
    return launch_in_clusters(queue, gemm_warpgroups<Shape>, dim3(blocks, splits), dim3(1, splits), 3 * kWarpgroup,
                              Shape::kRingBytes + Shape::kTailBytes, args);
  }
}

template <Element kElement>
cudaError_t launch_warpgroups_of(const Queue& queue, const WarpgroupArgs& args) {
  if constexpr (kElement == Element::kE4M3) {
    if (args.gemm.group_scales != nullptr) return launch_tile<BlockByteReader>(queue, args);
  }
  if constexpr (kElement == Element::kE2M1 || kElement == Element::kE4M3 || kElement == Element::kInt8) {
    if (args.gemm.has_byte_input()) return launch_tile<ByteReader<kElement>>(queue, args);
  }
  return with_reader<kElement>(args.gemm.layout, [&]<typename Reader>() { return launch_tile<Reader>(queue, args); });
}

}  // namespace nybble::cuda
