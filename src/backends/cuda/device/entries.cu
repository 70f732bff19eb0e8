// Norms of heads, and what else makes the cached entries of sparse attention. A warp norms a head and turns it, in
// registers, with the weights and the angles ready before the last kernel ends. Where tokens are pooled, a block pools
// a group first. The same norm, with a gate in place of RoPE, follows Kimi delta attention. Latency bounds a single
// row, and memory a prompt.

#include "backends/cuda/device/op_cache.cuh"

namespace nybble::cuda {
namespace {

constexpr int kHeadWarps = 4;
constexpr int kHeldPairs = kMaxNormedHead / 2 / kWarp;
constexpr int kPoolBatch = 8;  // tokens whose loads overlap

NYBBLE_DEVICE float2 pair_at(const uint16_t* values, int pair) {
  return __bfloat1622float2(reinterpret_cast<const __nv_bfloat162*>(values)[pair]);
}

// A lane has pairs lane, lane + 32, ... of a head, of which at most one turns.
class HeadNorm {
 public:
  NYBBLE_DEVICE HeadNorm(const HeadNormArgs& args, int position, int first_weight = 0) : args_(args) {
    const int pair = (lane_ - args.turn.first_pair) & (kWarp - 1);
    turned_pair_ = pair < args.turn.pairs ? args.turn.first_pair + pair : -1;
    if (pair < args.turn.pairs) turn_ = turn_of(args.turn, position, pair);
    for_own_pairs(
        [&](int k, int own) { weights_[k] = reinterpret_cast<const float2*>(args.weights + first_weight)[own]; });
  }

  NYBBLE_DEVICE void apply(const auto& read_pair, uint16_t* output, const uint16_t* gates = nullptr) const {
    float2 values[kHeldPairs] = {};
    uint32_t own_gates[kHeldPairs] = {};
    for_own_pairs([&](int k, int own) {
      values[k] = read_pair(own);
      if (gates != nullptr) own_gates[k] = reinterpret_cast<const uint32_t*>(gates)[own];
    });
    float squares = 0;
#pragma unroll
    for (const float2& two : values) squares = fmaf(two.x, two.x, fmaf(two.y, two.y, squares));
    const float inverse = rsqrtf(__fdividef(reduce_lanes(squares, kWarp, Add()), args_.size) + args_.epsilon);
    for_own_pairs([&](int k, int own) {
      float2 two = {values[k].x * inverse * weights_[k].x, values[k].y * inverse * weights_[k].y};
      if (own == turned_pair_) two = turned(two, turn_);
      if (gates != nullptr) {
        const float2 gate = __bfloat1622float2(as_pair(own_gates[k]));
        two = {__fdividef(two.x, 1 + __expf(-gate.x)), __fdividef(two.y, 1 + __expf(-gate.y))};
      }
      reinterpret_cast<uint32_t*>(output)[own] = make_pair(two.x, two.y);
    });
  }

 private:
  NYBBLE_DEVICE void for_own_pairs(const auto& action) const {
#pragma unroll
    for (int k = 0; k < kHeldPairs; ++k) {
      if (const int own = k * kWarp + lane_; 2 * own < args_.size) action(k, own);
    }
  }

  const HeadNormArgs& args_;
  int lane_ = threadIdx.x % kWarp;
  int turned_pair_;
  float2 turn_ = {};
  float2 weights_[kHeldPairs] = {};
};

template <bool kReadsFloats, bool kGates = false>
__global__ void __launch_bounds__(kHeadWarps* kWarp) head_norm(const __grid_constant__ HeadNormArgs args) {
  let_next_kernel_start();
  const int row = blockIdx.x;
  const int own_first = (blockIdx.y * kHeadWarps + threadIdx.x / kWarp) * args.size;
  const HeadNorm norm(args, args.turn.pairs > 0 ? RowsCache(args.cache, row).position : 0,
                      args.has_own_weights && own_first < args.output.columns ? own_first : 0);
  wait_for_last_kernel();
  const Matrix& input = args.cache.fresh;
#pragma unroll 1
  for (int first = own_first; first < args.output.columns; first += gridDim.y * kHeadWarps * args.size) {
    const auto read_pair = [&](int pair) {
      return kReadsFloats ? reinterpret_cast<const float2*>(input.row<float>(row) + first)[pair]
                          : pair_at(input.row<uint16_t>(row) + first, pair);
    };
    norm.apply(read_pair, args.output.row<uint16_t>(row) + first,
               kGates ? args.gates.row<uint16_t>(row) + first : nullptr);
  }
}

// The running softmax of one channel.
struct Pool {
  NYBBLE_DEVICE void add(float gate, float value) {
    const float top = fmaxf(highest, gate);
    const float kept = __expf(highest - top);
    const float weight = __expf(gate - top);
    total = fmaf(total, kept, weight);
    sum = fmaf(sum, kept, weight * value);
    highest = top;
  }

  float highest = -1e30F;
  float total = 0;
  float sum = 0;
};

// A thread pools a pair of channels.
__global__ void __launch_bounds__(kMaxNormedHead / 2) pooled_norm(const __grid_constant__ HeadNormArgs args) {
  __shared__ float2 pooled[kMaxNormedHead / 2];
  let_next_kernel_start();
  const RowsCache cache(args.cache, blockIdx.x);
  const int end = cache.position + 1;
  const int pair = min(threadIdx.x, args.size / 2 - 1);
  uint16_t* output = args.output.row<uint16_t>(blockIdx.x);
  if (end % args.group != 0) {
    wait_for_last_kernel();
    reinterpret_cast<uint32_t*>(output)[pair] = 0;
    return cache.store_own();
  }
  const HeadNorm norm(args, cache.position);
  const int width = args.cache.fresh.columns / 2;
  Pool pools[2];
#pragma unroll 1
  for (int first = max(0, end - (args.overlaps ? 2 : 1) * args.group); first < end; first += kPoolBatch) {
    const uint16_t* rows[kPoolBatch];
    float2 biases[kPoolBatch];
#pragma unroll
    for (int i = 0; i < kPoolBatch; ++i) {
      const int token = min(first + i, end - 1);
      const int in_group = token - (end - args.group);
      const int half = args.overlaps && in_group >= 0 ? args.size : 0;
      rows[i] = cache.at(cache.place_of(token)) + half;
      biases[i] = reinterpret_cast<const float2*>(
          args.biases + (in_group < 0 ? in_group + args.group : in_group) * width + half)[pair];
    }
    wait_for_last_kernel();
    float2 values[kPoolBatch];
    float2 gates[kPoolBatch];
#pragma unroll
    for (int i = 0; i < kPoolBatch; ++i) {
      values[i] = pair_at(rows[i], pair);
      gates[i] = pair_at(rows[i] + width, pair);
    }
#pragma unroll
    for (int i = 0; i < kPoolBatch; ++i) {
      pools[0].add(first + i < end ? gates[i].x + biases[i].x : -INFINITY, values[i].x);
      pools[1].add(first + i < end ? gates[i].y + biases[i].y : -INFINITY, values[i].y);
    }
  }
  pooled[threadIdx.x] = {__fdividef(pools[0].sum, pools[0].total), __fdividef(pools[1].sum, pools[1].total)};
  __syncthreads();
  if (threadIdx.x < kWarp) norm.apply([&](int own) { return pooled[own]; }, output);
  cache.store_own();
}

__global__ void __launch_bounds__(128) fill_cache(const __grid_constant__ CacheArgs args) {
  let_next_kernel_start();
  const RowsCache cache(args, blockIdx.x);
  wait_for_last_kernel();
  cache.store_own();
}

}  // namespace

cudaError_t launch_fill_cache(const Queue& queue, const CacheArgs& cache, int rows) {
  return launch(queue, fill_cache, rows, 128, 0, cache);
}

cudaError_t launch_head_norm(const Queue& queue, const HeadNormArgs& args, int rows) {
  // Where rows fill the GPU, a warp keeps its weights and angles for several heads.
  const int most = ceil_div(args.output.columns / args.size, kHeadWarps);
  const int blocks = args.has_own_weights ? most : std::min(most, ceil_div(16 * queue.multiprocessors, rows));
  auto* ungated = args.cache.fresh.type == Element::kF32 ? head_norm<true> : head_norm<false>;
  return launch(queue, args.gates.data != nullptr ? head_norm<false, true> : ungated, dim3(rows, blocks),
                kHeadWarps * kWarp, 0, args);
}

cudaError_t launch_pooled_norm(const Queue& queue, const HeadNormArgs& args, int rows) {
  return launch(queue, pooled_norm, rows, round_up(args.size / 2, kWarp), 0, args);
}

}  // namespace nybble::cuda
