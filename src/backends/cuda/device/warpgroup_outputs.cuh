#pragma once

// The end of the wgmma GEMM. A lane writes its sums straight from the registers: two neighbouring outputs of a
// token, so that eight lanes fill a sector. Only eight warps run this, with nothing to hide a wait behind. So it has no
// branches, and loads nothing but a table in shared memory that the warp asked for before the GEMM.
//
// Where K is split over a cluster, the blocks take turns at owning eight tokens. The others send their sums into the
// owner's ring, as [its eight tokens][sender][strip][thread], and it adds them in the order of K.

#include "backends/cuda/device/gemm_io.cuh"
#include "backends/cuda/device/hopper.cuh"
#include "backends/cuda/warpgroup_tiles.h"

namespace nybble::cuda {

// A place in the output, where nothing is written unless `row` is below `end`.
struct OutputPlace {
  uint8_t* column;
  uint32_t row_bytes;
  int row;
  int end;

  NYBBLE_DEVICE OutputPlace only_if(bool wanted) const { return {column, row_bytes, row, wanted ? end : 0}; }

#define NYBBLE_IF_INSIDE(instruction, ...)                                                                \
  asm volatile(                                                                                           \
      "{\n.reg .pred inside;\n.reg .b64 to;\nsetp.lt.s32 inside, %0, %1;\nmad.wide.u32 to, %0, %2, %3;\n" \
      "@inside " instruction ";\n}"                                                                       \
      :                                                                                                   \
      : "r"(row), "r"(end), "r"(row_bytes), "l"(column), __VA_ARGS__)
  NYBBLE_DEVICE void store(uint16_t bits) const { NYBBLE_IF_INSIDE("st.global.b16 [to], %4", "h"(bits)); }
  NYBBLE_DEVICE void store(uint32_t bits) const { NYBBLE_IF_INSIDE("st.global.b32 [to], %4", "r"(bits)); }
  NYBBLE_DEVICE void store(float2 pair) const {
    NYBBLE_IF_INSIDE("st.global.v2.f32 [to], {%4, %5}", "f"(pair.x), "f"(pair.y));
  }
  // The L2 cache adds, which saves waiting for a load. Each output is added to once, so there is no order to vary.
  NYBBLE_DEVICE void add(float value) const { NYBBLE_IF_INSIDE("red.global.add.f32 [to], %4", "f"(value)); }
  NYBBLE_DEVICE void add(float2 pair) const {
    NYBBLE_IF_INSIDE("red.global.add.v2.f32 [to], {%4, %5}", "f"(pair.x), "f"(pair.y));
  }
#undef NYBBLE_IF_INSIDE
};

template <int kStrips, int kTokens>
struct alignas(16) OutputTable {
  struct Token {
    int row;
    float scale;
  };

  float4 terms[kStrips][kStripRows / 2];  // two RowTerms each
  Token tokens[kTokens];
};

// A warp's outputs of one tile.
template <typename Shape>
class WarpOutputs {
 public:
  NYBBLE_DEVICE WarpOutputs(const GemmArgs& gemm, const BlockWork& work, uint8_t* shared, int warp, int lane)
      : table_(reinterpret_cast<Table*>(shared + Shape::kRingBytes)[warp]),
        first_((work.weight_block * Shape::kBlockStrips + warp * kStrips) * kStripRows),
        tokens_(work.rows),
        lane_(lane) {
    __syncwarp();
    if (lane < 8 * kStrips) {
      copy_async(shared_address(&table_.terms[lane / 8][lane % 8]),
                 work.strip_at(gemm, first_ / kStripRows + lane / 8) + gemm.layout.terms_at + lane % 8 * 16);
    }
    int rows[ceil_div(Shape::kTokens, kWarp)];
#pragma unroll
    for (int i = 0; i * kWarp < Shape::kTokens; ++i) rows[i] = work.output_row(gemm, i * kWarp + lane);
#pragma unroll
    for (int i = 0; i * kWarp < Shape::kTokens; ++i) {
      if (i * kWarp + lane >= Shape::kTokens) break;
      auto& token = table_.tokens[i * kWarp + lane];
      token.row = rows[i];
      if (gemm.token_scales == nullptr || rows[i] == gemm.rows) {
        token.scale = 1;
      } else {
        copy_word_async(shared_address(&token.scale), gemm.token_scales + BlockWork::input_row(gemm, rows[i]));
      }
    }
    commit_copies();
  }

  NYBBLE_DEVICE void write(const GemmArgs& gemm, const typename Shape::AllSums& sums) const {
    write_each(gemm, [&](const auto& write_eight) {
#pragma unroll
      for (int eight = 0; eight < Shape::kTokens / 8; ++eight) {
        if (eight > 0 && eight % 4 == 0 && 8 * eight >= tokens_) break;
        write_eight(eight, [&](int strip) { return sums[strip][eight]; });
      }
    });
  }

  // The whole block calls this at its start, before a __syncthreads().
  static NYBBLE_DEVICE void prepare_for_splits(const uint8_t* shared) {
    if (threadIdx.x != 0) return;
    init_barrier(shared_address(shared) + Shape::kSplitBarrierAt, 1);
    show_barriers_to_cluster();
  }

  NYBBLE_DEVICE void add_splits_and_write(const GemmArgs& gemm, const typename Shape::AllSums& sums,
                                          const uint8_t* shared, int thread) const {
    constexpr int kThreads = Shape::kWarps * kWarp;
    constexpr int kPartBytes = kStrips * kThreads * sizeof(float4);
    const int splits = gridDim.y;
    const uint32_t barrier = shared_address(shared) + Shape::kSplitBarrierAt;
    const float4* parts = reinterpret_cast<const float4*>(shared) + thread;
    const int own_eights = (ceil_div(tokens_, 8) + splits - 1 - blockIdx.y) / splits;
    if (thread == 0) arrive_expecting(barrier, own_eights * splits * kPartBytes);
    meet_cluster();  // all have finished with their rings
    int owner = 0;
    uint32_t place = shared_address(parts) + blockIdx.y * kPartBytes;
#pragma unroll
    for (int eight = 0; eight < Shape::kTokens / 8; ++eight) {
      if (8 * eight >= tokens_) break;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        send(in_block(place + strip * kPartBytes / kStrips, owner), sums[strip][eight], in_block(barrier, owner));
      if (++owner < splits) continue;
      owner = 0;
      place += splits * kPartBytes;
    }
    write_each(gemm, [&](const auto& write_eight) {
      wait_for_phase(barrier, 0);
#pragma unroll 1
      for (int own = 0; own < own_eights; ++own) {
        float4 totals[kStrips] = {};
#pragma unroll
        for (int i = 0; i < kMaxSegments * kStrips; ++i) {
          if (i / kStrips >= splits) continue;
          totals[i % kStrips] = add_flushing(totals[i % kStrips], parts[(own * splits * kStrips + i) * kThreads]);
        }
        write_eight(own * splits + blockIdx.y, [&](int strip) { return totals[strip]; });
      }
    });
  }

 private:
  static constexpr int kStrips = Shape::kStrips;
  using Table = OutputTable<kStrips, Shape::kTokens>;

  // `each_eight` hands the lane's sums for every eight tokens to its argument.
  NYBBLE_DEVICE void write_each(const GemmArgs& gemm, const auto& each_eight) const {
    wait_for_copies<0>();
    __syncwarp();
    const bool wide = gemm.output.type == Element::kF32;
    const bool adds = gemm.epilogue == Epilogue::kAccumulate;
    const int bytes = wide ? 4 : 2;

    // A lane takes part in a strip if `holds` the count of outputs that are left from its own on.
    const auto write_all = [&](int outputs_a_column, const auto& holds, const auto& put) {
      float4 terms[kStrips];
      OutputPlace places[kStrips];
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        const int own = first_ + i * kStripRows + lane_ / 4 * 2;
        terms[i] = table_.terms[i][lane_ / 4];
        places[i] = {static_cast<uint8_t*>(gemm.output.data) + own / outputs_a_column * bytes,
                     static_cast<uint32_t>(gemm.output.stride * bytes), 0, holds(gemm.outputs - own) ? gemm.rows : 0};
      }
      each_eight([&](int eight, const auto& sums_of) {
        // An ordinary load would be hoisted above the choice of epilogue, and all that follows from it spilled.
        const uint4 tokens = load_shared(shared_address(&table_.tokens[8 * eight + lane_ % 4 * 2]));
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          const bool first = i < kStrips;
          const int strip = i % kStrips;
          const float scale = __uint_as_float(first ? tokens.y : tokens.w);
          const float4 sums = sums_of(strip);
          const float4& term = terms[strip];
          places[strip].row = first ? tokens.x : tokens.z;
          put(places[strip], float2{fmaf(first ? sums.x : sums.y, __fmul_rn(term.x, scale), term.y),
                                    fmaf(first ? sums.z : sums.w, __fmul_rn(term.z, scale), term.w)});
        }
      });
    };
    const auto a_pair = [](int left) { return left >= 2; };
    const auto only_one = [](int left) { return left == 1; };
    if (gemm.outputs % 2 != 0 && gemm.outputs < first_ + kStrips * kStripRows) {
      write_all(1, only_one, [&](const OutputPlace& place, float2 pair) {
        place.only_if(!wide).store(to_bf16(pair.x));
        place.only_if(wide && !adds).store(__float_as_uint(pair.x));
        place.only_if(adds).add(pair.x);
      });
    }
    if (gemm.epilogue == Epilogue::kGated) {
      write_all(2, a_pair, [&](const OutputPlace& place, float2 pair) {
        const float value = gated(gemm.gating, pair.x, pair.y);
        place.only_if(!wide).store(to_bf16(value));
        place.only_if(wide).store(__float_as_uint(value));
      });
    } else if (wide) {
      write_all(1, a_pair, [&](const OutputPlace& place, float2 pair) {
        place.only_if(!adds).store(pair);
        place.only_if(adds).add(pair);
      });
    } else {
      write_all(1, a_pair, [&](const OutputPlace& place, float2 pair) { place.store(make_pair(pair.x, pair.y)); });
    }
  }

  Table& table_;
  int first_;
  int tokens_;
  int lane_;
};

}  // namespace nybble::cuda
