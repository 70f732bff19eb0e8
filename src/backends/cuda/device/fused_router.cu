// A router's norm, GEMM, choice and sort for a few tokens, in one kernel. Latency bounds it.
//
// A block multiplies one strip of the weights by eight tokens over 1,024 inputs. Its weights are in registers before
// the last kernel ends, and it reads the tokens straight into operand B, as two bf16 parts that together keep 16 bits.
// Its sums and the tokens' squares go by mail to one more block. That adds them, applies the norm's factor, and chooses
// with a warp for each token.
//
// The mail is [token][part of the inputs][the sums of all strips, then four sums of squares].

#include "backends/cuda/device/choice.cuh"
#include "backends/cuda/device/mail.cuh"

namespace nybble::cuda {
namespace {

constexpr int kWarps = kMaxFusedRouterTokens;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlockTokens = 8;
constexpr int kWarpSteps = kFusedRouterInputs / kWarps / 16;
static_assert(16 * kWarpSteps == kTileInputs);

NYBBLE_DEVICE const uint8_t* strip_at(const RouterGemm& gemm, int strip) {
  return gemm.weights + strip * gemm.layout.strip_bytes;
}

NYBBLE_DEVICE void multiply(const RouterGemm& gemm, const RouteArgs& route, int warp, int lane) {
  constexpr int kWords = kStripRows + 4;
  __shared__ __align__(8) float of_warps[kWarps][kBlockTokens][kWords];
  const int strip = blockIdx.x;
  const int tile = blockIdx.y * kWarps + warp;
  const int first_token = blockIdx.z * kBlockTokens;
  const bool is_inside = tile < gemm.layout.tiles;
  const auto pairs_of = [&](const float* values) {
    return reinterpret_cast<const float2*>(values + tile * kTileInputs) + lane % 4;
  };
  const float2* inputs = pairs_of(gemm.input.row<float>(min(first_token + lane / 4, route.tokens - 1)));
  uint4 weights[kWarpSteps] = {};
  float2 gains[2 * kWarpSteps] = {};
  float2 values[2 * kWarpSteps] = {};
  if (is_inside) {
#pragma unroll
    for (int i = 0; i < kWarpSteps; ++i)
      weights[i] = reinterpret_cast<const uint4*>(strip_at(gemm, strip))[(tile * kWarpSteps + i) * kWarp + lane];
#pragma unroll
    for (int i = 0; i < 2 * kWarpSteps; ++i) gains[i] = pairs_of(gemm.gains)[4 * i];
  }
  wait_for_last_kernel();
  if (is_inside) {
#pragma unroll
    for (int i = 0; i < 2 * kWarpSteps; ++i) values[i] = inputs[4 * i];
  }
  let_next_kernel_start();

  float squares = 0;
  float4 sums = {};
  float4 rests = {};
#pragma unroll
  for (int step = 0; step < kWarpSteps; ++step) {
    uint32_t rounded[2];
    uint32_t rest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 x = values[2 * step + half];
      const float2 scaled = {x.x * gains[2 * step + half].x, x.y * gains[2 * step + half].y};
      squares = fmaf(x.x, x.x, fmaf(x.y, x.y, squares));
      rounded[half] = make_pair(scaled.x, scaled.y);
      rest[half] = make_pair(scaled.x - decode_bf16(rounded[half]), scaled.y - decode_bf16(rounded[half] >> 16));
    }
    multiply_add(sums, weights[step], rounded[0], rounded[1]);
    multiply_add(rests, weights[step], rest[0], rest[1]);
  }
  sums += rests;
  *reinterpret_cast<float2*>(&of_warps[warp][lane % 4 * 2][lane / 4 * 2]) = {sums.x, sums.z};
  *reinterpret_cast<float2*>(&of_warps[warp][lane % 4 * 2 + 1][lane / 4 * 2]) = {sums.y, sums.w};
  of_warps[warp][lane / 4][kStripRows + lane % 4] = squares;
  __syncthreads();

  const int token = threadIdx.x / kWords;
  const int word = threadIdx.x % kWords;
  if (token >= min(kBlockTokens, route.tokens - first_token) || (word >= kStripRows && strip + 1 < gridDim.x)) return;
  float total = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) total += of_warps[other][token][word];
  post(route.mailbox + ((first_token + token) * gemm.parts() + blockIdx.y) * gemm.words() + strip * kStripRows + word,
       float_bits(total));
}

// Shared memory has each token's words, the terms of each output, the experts' counts, and each token's keys.
NYBBLE_DEVICE void choose_and_sort(const RouterGemm& gemm, const RouteArgs& route, int warp, int lane) {
  extern __shared__ float4 sums[];
  __shared__ int used_tiles;
  const int boxes = gemm.words() / 4;
  auto* terms = reinterpret_cast<RowTerms*>(sums + route.tokens * boxes);
  int* counts = reinterpret_cast<int*>(terms + gemm.outputs);
  auto* keys = reinterpret_cast<uint32_t*>(counts + route.rule.members()) + warp * route.rule.experts;
#pragma unroll 1
  for (int i = threadIdx.x; i < route.rule.members(); i += kThreads) {
    counts[i] = 0;
    if (i < gemm.outputs)
      terms[i] =
          reinterpret_cast<const RowTerms*>(strip_at(gemm, i / kStripRows) + gemm.layout.terms_at)[i % kStripRows];
  }
  if (threadIdx.x == 0) used_tiles = 0;
  wait_for_last_kernel();
  let_next_kernel_start();

#pragma unroll 1
  for (int own = threadIdx.x; own < route.tokens * boxes; own += kThreads) {
    constexpr int kBatch = 4;
    uint4* first = reinterpret_cast<uint4*>(route.mailbox) + own / boxes * gemm.parts() * boxes + own % boxes;
    float4 sum = {};
#pragma unroll 1
    for (int part = 0; part < gemm.parts(); part += kBatch) {
      uint4 mail[kBatch];
      collect(mail, gemm.parts() - part, [&](int i) { return first + (part + i) * boxes; });
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sum += as_floats(mail[i]);
    }
    sums[own] = sum;
  }
  __syncthreads();

  if (warp < route.tokens) {
    auto* logits = reinterpret_cast<float*>(sums + warp * boxes);
    const float4 squares = sums[(warp + 1) * boxes - 1];
    const float factor =
        rsqrtf(((squares.x + squares.y) + (squares.z + squares.w)) / gemm.input.columns + gemm.epsilon);
#pragma unroll 1
    for (int i = lane; i < gemm.outputs; i += kWarp)
      route.logits.row<float>(warp)[i] = logits[i] = fmaf(logits[i], terms[i].scale * factor, terms[i].bias);
    __syncwarp();
    if (route.tokens == 1) {
      route_single_token(route, logits, keys, lane);
    } else {
      route_token(route, warp, logits, keys, {counts}, lane);
    }
  }
  if (route.tokens == 1) return;
  __syncthreads();
  cut_tiles(route, {counts}, used_tiles);
}

// Block (x, y, z) takes strip x, part y of the inputs and eight tokens z. Of the blocks past the last part, the very
// last chooses.
__global__ void __launch_bounds__(kThreads, 2)
    route_few_tokens(const __grid_constant__ RouterGemm gemm, const __grid_constant__ RouteArgs route) {
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (route.tokens == 1) let_next_kernel_start();
  if (blockIdx.y + 1 < gridDim.y) {
    multiply(gemm, route, warp, lane);
  } else if (blockIdx.x + 1 == gridDim.x && blockIdx.z + 1 == gridDim.z) {
    choose_and_sort(gemm, route, warp, lane);
  }
}

}  // namespace

cudaError_t launch_fused_router(const Queue& queue, const RouterGemm& gemm, const RouteArgs& route) {
  const dim3 grid(ceil_div(gemm.outputs, kStripRows), gemm.parts() + 1, ceil_div(route.tokens, kBlockTokens));
  return launch(queue, route_few_tokens, grid, kThreads, gemm.shared_bytes(route), gemm, route);
}

}  // namespace nybble::cuda
