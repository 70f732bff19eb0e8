// LoRA's shrink and expansion on tensor cores. An adapter's weights are operand A of mma, and stay in registers while
// a block goes through its tiles. Operand B is a tile's four rows: column 2r has row r rounded to bf16, and column
// 2r + 1 what the rounding left, so lane 4g + t ends with both halves of the sums of row t.
//
// Latency bounds a step of decoding. So the shrink runs beside its layer's GEMM where that allows it, and the expansion
// asks for its weights before either has ended.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/lora_launches.h"

namespace nybble::cuda {
namespace {

constexpr int kMaxTiles = kWarp / kLoraTileWords;  // of a block
constexpr int kShrinkWarps = 16;
constexpr int kExpandWarps = 4;

// Reading weights once for several tiles pays only when there are blocks to spare.
int tiles_a_block(const Queue& queue, const LoraArgs& args) {
  return args.tile_count > queue.multiprocessors ? kMaxTiles : 1;
}

// The tiles of block z, with one word in each lane. Those past the last are spare ones.
class OwnTiles {
 public:
  NYBBLE_DEVICE OwnTiles(const LoraArgs& args, int count) {
    const int index = blockIdx.z * count * kLoraTileWords + threadIdx.x % kWarp;
    word_ = index < args.tile_count * kLoraTileWords ? args.tiles[index] : 0;
  }

  NYBBLE_DEVICE int slot(int tile) const { return word(tile, 0); }
  NYBBLE_DEVICE int rank(int tile) const { return word(tile, 1); }
  NYBBLE_DEVICE int rows(int tile) const { return word(tile, 2); }
  NYBBLE_DEVICE int row(int tile, int place) const { return word(tile, 3 + place); }

 private:
  NYBBLE_DEVICE int word(int tile, int index) const {
    return __shfl_sync(kAllLanes, word_, tile * kLoraTileWords + index);
  }

  int word_;
};

// Two values of operand B, in the column of this lane.
NYBBLE_DEVICE uint32_t rounded_or_left(float low, float high) {
  const float2 rounded = threadIdx.x / 4 % 2 == 0 ? float2{} : __bfloat1622float2(as_pair(make_pair(low, high)));
  return make_pair(low - rounded.x, high - rounded.y);
}

// Eight values of a row, as they were loaded.
template <typename T>
struct Eight {
  uint4 words[sizeof(T) / 2];

  static NYBBLE_DEVICE Eight at(const T* place) { return *reinterpret_cast<const Eight*>(place); }
  NYBBLE_DEVICE float2 pair(int index) const {
    if constexpr (sizeof(T) == 4) return reinterpret_cast<const float2*>(words)[index];
    return __bfloat1622float2(as_pair(reinterpret_cast<const uint32_t*>(words)[index]));
  }
  NYBBLE_DEVICE void set_pair(int index, float2 two) {
    if constexpr (sizeof(T) == 4) reinterpret_cast<float2*>(words)[index] = two;
    if constexpr (sizeof(T) == 2) reinterpret_cast<uint32_t*>(words)[index] = make_pair(two.x, two.y);
  }
};

// Block x makes 16 sums over term y, which its warps share. In each 32 inputs, lane 4g + t has the eight from 8t on, of
// the weights of sums g and g + 8.
template <typename T>
__global__ void __launch_bounds__(kShrinkWarps* kWarp, 4 / sizeof(T))
    shrink(const LoraArgs args, const Matrix input, int tile_count, bool has_old_input) {
  constexpr int kSteps = kLoraSplit / kShrinkWarps / kWarp;
  constexpr int kSums = kLoraRankUnit + 1;  // with the squares
  __shared__ float shares[kMaxTiles][kShrinkWarps][kLoraTileRows * kSums];
  let_next_kernel_start();
  const OwnTiles tiles(args, tile_count);
  const int warp = threadIdx.x / kWarp;
  const int g = threadIdx.x % kWarp / 4;
  const int t = threadIdx.x % 4;
  const int first_sum = blockIdx.x * kLoraRankUnit;
  const int first = blockIdx.y * kLoraSplit + warp * kSteps * kWarp + 8 * t;
  const auto has_sums = [&, first_rank = first_sum % args.rank](int tile) { return first_rank < tiles.rank(tile); };

  uint4 weights[kSteps][2] = {};
  int held = -1;
#pragma unroll 1
  for (int tile = 0; tile < tile_count; ++tile) {
    if (!has_sums(tile)) continue;
    if (const int slot = tiles.slot(tile); slot != held) {
      held = slot;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const uint16_t* row = args.table.row<uint16_t>(slot * args.sums + first_sum + g + i % 2 * 8) + first;
        if (first + i / 2 * kWarp < input.columns)
          weights[i / 2][i % 2] = *reinterpret_cast<const uint4*>(row + i / 2 * kWarp);
      }
    }
    if (!has_old_input) wait_for_last_kernel();
    const T* row = input.row<T>(tiles.row(tile, g / 2)) + first;
    Eight<T> inputs[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (first + step * kWarp < input.columns) inputs[step] = Eight<T>::at(row + step * kWarp);
    }
    float4 sums = {};
    float squares = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t b[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = inputs[step].pair(i);
        squares = fmaf(two.x, two.x, fmaf(two.y, two.y, squares));
        b[i] = sizeof(T) == 4 ? rounded_or_left(two.x, two.y) : reinterpret_cast<const uint32_t*>(&inputs[step])[i];
      }
      const auto& [low, high] = weights[step];
      multiply_add(sums, {low.x, high.x, low.y, high.y}, b[0], b[1]);
      multiply_add(sums, {low.z, high.z, low.w, high.w}, b[2], b[3]);
    }
    // Rounding leaves nothing of bf16, whose odd columns only repeat the even ones.
    float* own = shares[tile][warp];
    own[t * kSums + g] = sizeof(T) == 4 ? sums.x + sums.y : sums.x;
    own[t * kSums + g + 8] = sizeof(T) == 4 ? sums.z + sums.w : sums.z;
    squares = reduce_lanes(squares, 4, Add());
    if (threadIdx.x % 8 == 0) own[g / 2 * kSums + kLoraRankUnit] = squares;
  }
  __syncthreads();
  // The expansion waits for this kernel alone, which therefore may not end before the GEMM. This warp has no more work.
  if (warp == kShrinkWarps - 1) return await_operands(false);

  constexpr int kThreadsOfTile = kShrinkWarps * kWarp / kMaxTiles;
  const int tile = threadIdx.x / kThreadsOfTile;
  if (tile >= tile_count || !has_sums(tile)) return;
  const int index = threadIdx.x % kThreadsOfTile;
  const int row = tiles.row(tile, index / kSums % kLoraTileRows);
  const bool is_of_squares = index % kSums == kLoraRankUnit;
  if (index / kSums >= tiles.rows(tile) || (is_of_squares && blockIdx.x > 0)) return;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kShrinkWarps; ++i) total += shares[tile][i][index];
  args.shrunk.row<float>(row)[blockIdx.y * (args.sums + 1) + (is_of_squares ? args.sums : first_sum + index % kSums)] =
      total;
}

// Four neighbouring sums of a row, added over its terms and normed.
NYBBLE_DEVICE float4 totals_of(const LoraArgs& args, const LoraExpansion& expansion, int row, int first_sum) {
  constexpr int kAtOnce = 5;
  float4 totals = {};
  float squares = 0;
#pragma unroll 1
  for (int first = 0; first < args.terms; first += kAtOnce) {
    float4 sums[kAtOnce] = {};
    float own_squares[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float* term = args.shrunk.row<float>(row) + (first + i) * (args.sums + 1);
      if (first + i >= args.terms) continue;
      sums[i] = {term[first_sum], term[first_sum + 1], term[first_sum + 2], term[first_sum + 3]};
      own_squares[i] = term[args.sums];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      totals += sums[i];
      squares += own_squares[i];
    }
  }
  const float factor = rsqrtf(fmaf(fabsf(squares), expansion.share, expansion.epsilon));
  return {totals.x * factor, totals.y * factor, totals.z * factor, totals.w * factor};
}

// A warp takes two runs of columns: neighbours, or a run of a gate and the same run of its up. Lane 4g + t has the
// weights of ranks 4t to 4t + 3 for the eight columns from 8g on, and ends with those columns of row t.
template <typename T, bool kGated>
__global__ void __launch_bounds__(kExpandWarps* kWarp, 5)
    expand(const LoraArgs args, const LoraExpansion expansion, int tile_count) {
  const OwnTiles tiles(args, tile_count);
  const int g = threadIdx.x % kWarp / 4;
  const int t = threadIdx.x % 4;
  const int first = (blockIdx.x * kExpandWarps + threadIdx.x / kWarp) * (kGated ? 1 : 2) * kLoraRunColumns + 8 * g;
  if (first >= expansion.output.columns) return;
  const bool has_second = kGated || first + kLoraRunColumns < expansion.output.columns;
  const int columns[2] = {first, first + (kGated ? expansion.output.columns : (has_second ? kLoraRunColumns : 0))};
  // Lanes with an odd g add up the sums of the second run, which may be of another part.
  const bool is_odd = g % 2 != 0;
  int first_sum = 4 * t;
#pragma unroll
  for (const int end : expansion.part_ends) first_sum += (is_odd ? columns[1] : first) >= end ? args.rank : 0;

  uint2 weights[2][8];
  int held = -1;
  const auto hold_weights = [&](int slot, int first_rank) {
    if (held == slot * args.rank + first_rank) return;
    held = slot * args.rank + first_rank;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint16_t* row = args.table.row<uint16_t>(slot * expansion.before.columns + columns[i / 8] + i % 8);
      weights[i / 8][i % 8] = reinterpret_cast<const uint2*>(row + first_rank)[t];
    }
  };
  if (tiles.rank(0) > 0) hold_weights(tiles.slot(0), 0);
  await_operands(tiles.rows(0) > 0);
#pragma unroll 1
  for (int tile = 0; tile < tile_count; ++tile) {
    const int rank = tiles.rank(tile);
    // Rows without an adapter need nothing but their gate.
    const int rows = rank > 0 || kGated ? tiles.rows(tile) : 0;
    if (rows == 0) continue;
    const int row = tiles.row(tile, t);
    Eight<T> outputs[2];
#pragma unroll
    for (int run = 0; run < 2; ++run) outputs[run] = Eight<T>::at(expansion.before.row<T>(row) + columns[run]);
    float2 added[2][4] = {};
#pragma unroll 1
    for (int first_rank = 0; first_rank < rank; first_rank += kLoraRankUnit) {
      hold_weights(tiles.slot(tile), first_rank);
      const float4 own = totals_of(args, expansion, tiles.row(tile, g / 2), first_sum + first_rank);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const auto of_run = [&](float total) { return __shfl_sync(kAllLanes, total, g / 2 * 8 + 4 * run + t); };
        const uint32_t low = rounded_or_left(of_run(own.x), of_run(own.y));
        const uint32_t high = rounded_or_left(of_run(own.z), of_run(own.w));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint2* two = &weights[run][2 * i];
          float4 sums = {added[run][i].x, 0, added[run][i].y, 0};
          multiply_add(sums, {two[0].x, two[1].x, two[0].y, two[1].y}, low, high);
          added[run][i] = {sums.x + sums.y, sums.z + sums.w};
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto sum_of = [&](int run) {
        return float2{outputs[run].pair(i).x + added[run][i].x, outputs[run].pair(i).y + added[run][i].y};
      };
      const float2 one = sum_of(0);
      const float2 other = sum_of(1);
      const Gating& gating = expansion.gating;
      outputs[0].set_pair(i, kGated ? float2{gated(gating, one.x, other.x), gated(gating, one.y, other.y)} : one);
      outputs[1].set_pair(i, other);
    }
    T* to = expansion.output.row<T>(row);
    if (t < rows) *reinterpret_cast<Eight<T>*>(to + columns[0]) = outputs[0];
    if (t < rows && !kGated && has_second) *reinterpret_cast<Eight<T>*>(to + columns[1]) = outputs[1];
  }
}

}  // namespace

cudaError_t launch_lora_shrink(const Queue& queue, const LoraArgs& args, const Matrix& input) {
  const int tiles = tiles_a_block(queue, args);
  return launch(queue, input.type == Element::kF32 ? shrink<float> : shrink<uint16_t>,
                dim3(args.sums / kLoraRankUnit, args.terms, ceil_div(args.tile_count, tiles)), kShrinkWarps * kWarp, 0,
                args, input, tiles, bool{queue.has_old_input});
}

cudaError_t launch_lora_expand(const Queue& queue, const LoraArgs& args, const LoraExpansion& expansion) {
  const int tiles = tiles_a_block(queue, args);
  const bool is_gated = expansion.before.columns > expansion.output.columns;
  auto* plain = expansion.output.type == Element::kF32 ? expand<float, false> : expand<uint16_t, false>;
  const int blocks = ceil_div(expansion.before.columns, 2 * kLoraRunColumns * kExpandWarps);
  return launch(queue, is_gated ? expand<uint16_t, true> : plain, dim3(blocks, 1, ceil_div(args.tile_count, tiles)),
                kExpandWarps * kWarp, 0, args, expansion, tiles);
}

}  // namespace nybble::cuda
