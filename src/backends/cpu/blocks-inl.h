// A MicroKernel (see linear-inl.h) whose dot products run over blocks of inputs, and are then scaled and summed in
// fp32.
//
// A lane holds consecutive weights of one output, and is multiplied by the same activations broadcast to every lane.
// Weights decode one vector of rows of a block: after start(), load(step) gives what each lane takes in that step.

#if defined(NYBBLE_CPU_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_BLOCKS_INL_H
#undef NYBBLE_CPU_BLOCKS_INL_H
#else
#define NYBBLE_CPU_BLOCKS_INL_H
#endif

#include <cstring>

#include "backends/cpu/dots-inl.h"
#include "backends/cpu/linear-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

HWY_INLINE Floats as_floats(Ints sums) { return hn::ConvertTo(kF32, sums); }
HWY_INLINE Floats as_floats(Floats sums) { return sums; }

// Four bytes of a row's inputs, in every lane.
HWY_INLINE Ints broadcast_unit(const void* units, int index) {
  int32_t unit = 0;
  std::memcpy(&unit, static_cast<const int32_t*>(units) + index, sizeof unit);
  return hn::Set(kI32, unit);
}

// What does not depend on the weight format. Without scales, a block's products go straight onto the sums.
template <typename Dot, int kInputs, bool kScaled>
struct BlockTiles {
  using Code = typename Dot::Code;
  static constexpr int kUnitBytes = 4;
  static constexpr int kStepInputs = kInputs;
  static constexpr int kSteps = kInputs * sizeof(Code) / kUnitBytes;
  static constexpr int kChunkBlocks = kExpandedBytes / (kSteps * kUnitStride);
  static constexpr int kChunkInputs = kChunkBlocks * kInputs;
  static constexpr int kMaxSums = kRegisters / 2 / Dot::kSumRegisters;
  static constexpr int kDirectRows = 4;
  static constexpr int kTileRows = 4;

  // AMX loads a block of a row fastest from a single line of the cache.
  struct alignas(kVectorBytes) Chunk {
    Code codes[kChunkBlocks][kInputs];
    float scales[kChunkBlocks];
    int32_t corrections[kChunkBlocks];  // for the weights' offset (see dots-inl.h)
  };
  struct Block {
    Code* codes;
    float& scale;
    int32_t& correction;
  };
  struct ExpandedVector {
    Ints steps[kSteps];
    HWY_INLINE Ints load(int step) const { return steps[step]; }
  };
  struct Expanded {
    ExpandedVector weights[kChunkBlocks][kPanelVectors];
    Floats scales[kChunkBlocks][kPanelVectors];
  };

  // Performs any declared rounding, and calls store(first input, scale of its elements, block) for each block.
  template <typename Store>
  static HWY_INLINE void for_each_block(const std::optional<ActivationRounding>& rounding, float* values, int count,
                                        Chunk* chunks, int stride, const Store& store) {
    float scale = 1;
    for (int first = 0, group_end = 0; first < count; first += kInputs) {
      if (rounding && first == group_end) {
        group_end = rounding->group == 0 ? count : std::min(count, first + rounding->group);
        scale = quantize_group(*rounding, values + first, group_end - first);
      }
      Chunk& chunk = chunks[first / kChunkInputs * stride];
      const int block = first % kChunkInputs / kInputs;
      store(first, scale, Block{chunk.codes[block], chunk.scales[block], chunk.corrections[block]});
    }
  }

  template <int kRows, int kVectors, typename Vector>
  static HWY_INLINE void multiply_block(const Vector* weights, const Floats* scales, const Chunk* chunks, int block,
                                        float* sums) {
    typename Dot::Sum tile[kRows][kVectors];
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kScaled) {
          tile[r][v] = Dot::start(chunks[r].corrections[block]);
        } else {
          tile[r][v] = hn::Load(kF32, sums + r * kPanelRows + v * kLanes);
        }
      }
    }
    NYBBLE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Ints w[kVectors];
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) w[v] = weights[v].load(step);
      NYBBLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints x = broadcast_unit(chunks[r].codes[block], step);
        NYBBLE_UNROLL
        for (int v = 0; v < kVectors; ++v) Dot::add(tile[r][v], w[v], x);
      }
    }
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats row_scale = hn::Set(kF32, chunks[r].scales[block]);
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* sum = sums + r * kPanelRows + v * kLanes;
        const Floats dot = as_floats(Dot::finish(tile[r][v]));
        hn::Store(kScaled ? hn::MulAdd(dot, hn::Mul(scales[v], row_scale), hn::Load(kF32, sum)) : dot, kF32, sum);
      }
    }
  }

  template <int kRows>
  static HWY_NOINLINE void multiply(const Expanded& expanded, int inputs, const Chunk* chunks, float* sums,
                                    Lookahead ahead) {
    constexpr int kVectors = kRows * kPanelVectors <= kMaxSums ? kPanelVectors : 2;
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      for (int block = 0; block < inputs / kInputs; ++block) {
        ahead.step<kChunkBlocks * kPanelVectors / kVectors>();
        multiply_block<kRows, kVectors>(&expanded.weights[block][first], &expanded.scales[block][first], chunks, block,
                                        sums + first * kLanes);
      }
    }
  }
};

// All but store_row().
template <typename Weights, typename Dot, int kInputs, bool kScaled = true>
struct BlockMicroKernel : BlockTiles<Dot, kInputs, kScaled> {
  using Tiles = BlockTiles<Dot, kInputs, kScaled>;

  template <int kRows>
  static HWY_INLINE void multiply_packed(const PanelCursor& cursor, const typename Tiles::Chunk* chunks, unsigned input,
                                         float* sums) {
    constexpr int kVectors = kRows == 1 ? kPanelVectors : 2;
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      Weights weights[kVectors];
      Floats scales[kVectors];
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v].start(cursor, first + v);
      if constexpr (kScaled) cursor.load_scales(first, scales);
      Tiles::template multiply_block<kRows, kVectors>(weights, scales, chunks, input / kInputs, sums + first * kLanes);
    }
  }

  // With kRemoved, bytes lose that offset.
  template <int kRemoved = 0>
  static HWY_NOINLINE void expand(PanelCursor& start, int inputs, typename Tiles::Expanded& expanded) {
    PanelCursor cursor = start;
    for (int block = 0; block < inputs / kInputs; ++block, cursor.advance(kInputs)) {
      if constexpr (kScaled) cursor.load_scales(0, expanded.scales[block]);
      for (int v = 0; v < kPanelVectors; ++v) {
        Weights weights;
        weights.start(cursor, v);
        NYBBLE_UNROLL
        for (int step = 0; step < Tiles::kSteps; ++step) {
          expanded.weights[block][v].steps[step] =
              hn::BitCast(kI32, hn::Sub(hn::BitCast(kU8, weights.load(step)), hn::Set(kU8, kRemoved)));
        }
      }
    }
    start = cursor;
  }

  // Bytes give the same bits either way, so a few rows keep to the vectors.
  static constexpr int kLeastAmxRows = HWY_TARGET == HWY_AVX3 && sizeof(typename Dot::Code) == 1 ? 12 : 0;
  static constexpr int kBlockBytes = kInputs;

  static void multiply_on_amx(PanelCursor& cursor, int inputs, const typename Tiles::Chunk* chunks,
                              const void* next_inputs, int rows, float* sums) {
    static_assert(sizeof *chunks == amx::chunk_bytes(kBlockBytes));
    const uint8_t* start = cursor.codes();
    typename Tiles::Expanded expanded;
    expand<Weights::kOffset>(cursor, inputs, expanded);
    amx::add_blocks({rows, inputs / kInputs, kBlockBytes, expanded.weights,
                     reinterpret_cast<const float*>(expanded.scales), chunks->codes, chunks->scales, sums, next_inputs,
                     cursor.codes(), static_cast<size_t>(cursor.codes() - start)});
  }
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
