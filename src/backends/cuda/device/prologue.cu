// The prologue of a GEMM: RMS norm, prescale, rotation and activation rounding, from the layer's input to rows of bf16,
// or of bytes with their scales. A thread takes eight inputs at a time. Where a statistic of the whole row is needed,
// one block takes the row; otherwise blocks split it. Latency bounds a few rows, and memory many.

#include <algorithm>

#include "backends/cuda/device/input_chunks.cuh"

namespace nybble::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kSplitThreads = 128;

// Zeros past the end of the row.
NYBBLE_DEVICE Chunk load_chunk(const Matrix& matrix, int row, int first) {
  if (first >= matrix.columns) return {};
  Chunk chunk = load_whole_chunk(matrix, row, first);
#pragma unroll
  for (int i = 1; i < kChunk; ++i) chunk.values[i] = first + i < matrix.columns ? chunk.values[i] : 0;
  return chunk;
}

NYBBLE_DEVICE Chunk load_gains(const Prologue& args, int first) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    chunk.values[i] =
        args.constants.gains != nullptr && first + i < args.input.columns ? __ldg(args.constants.gains + first + i) : 1;
  }
  return chunk;
}

NYBBLE_DEVICE Chunk gather_chunk(const Matrix& matrix, const int32_t* order, int row, int first) {
  Chunk chunk = {};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (first + i >= matrix.columns) continue;
    const int input = __ldg(order + first + i);
    chunk.values[i] =
        matrix.type == Element::kF32 ? matrix.row<float>(row)[input] : decode_bf16(matrix.row<uint16_t>(row)[input]);
  }
  return chunk;
}

NYBBLE_DEVICE void store_chunk(const Matrix& matrix, int row, int first, const Chunk& chunk) {
  if (first >= matrix.stride) return;
  const float* v = chunk.values;
  if (matrix.type == Element::kF32) {
    auto* vectors = reinterpret_cast<float4*>(matrix.row<float>(row) + first);
    vectors[0] = {v[0], v[1], v[2], v[3]};
    vectors[1] = {v[4], v[5], v[6], v[7]};
  } else {
    *reinterpret_cast<uint4*>(matrix.row<uint16_t>(row) + first) = narrowed(chunk);
  }
}

// The values, times `factor`, are E4M3 or int8. Two neighbouring lanes interleave their chunks.
NYBBLE_DEVICE void store_bytes(const Matrix& matrix, Element type, int row, int first, const Chunk& chunk,
                               float factor) {
  const auto two = [&](int i) -> uint32_t {
    const float low = chunk.values[i] * factor;
    const float high = chunk.values[i + 1] * factor;
    if (type == Element::kInt8) return __byte_perm(__float2int_rn(low), __float2int_rn(high), 0x40);
    uint16_t codes = 0;
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
#endif
    return codes;
  };
  const uint32_t words[2] = {__byte_perm(two(0), two(2), 0x5410), __byte_perm(two(4), two(6), 0x5410)};
  const bool odd = threadIdx.x % 2 != 0;
  const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? words[0] : words[1], 1);
  const uint32_t lower = odd ? other : words[0];
  const uint32_t upper = odd ? words[1] : other;
  if (first >= matrix.stride) return;
  *reinterpret_cast<uint2*>(matrix.row<uint8_t>(row) + first) = {__byte_perm(lower, upper, 0x5140),
                                                                 __byte_perm(lower, upper, 0x7362)};
}

// The power of two that brings the largest magnitude of a token to 128 or more, so that E4M3 holds all of its MX
// values from 2^-13 of that up.
NYBBLE_DEVICE float base_of_token(float largest) {
  return float_bits(largest) >= 0x7F800000 ? NAN
                                           : power_of_two(max(-126, static_cast<int>(float_bits(largest) >> 23) - 134));
}

// `reduce` takes the largest of some unsigned number over the group. Magnitudes are compared by their bits.
template <typename Reduce>
NYBBLE_DEVICE Extent joined(const ActivationRounding& rounding, const Extent& own, Reduce reduce) {
  const auto magnitude = [&](float value) { return bits_float(reduce(float_bits(fabsf(value)) & 0x7FFFFFFF)); };
  if (rounding.rule != ScaleRule::kMinMax) return {magnitude(own.largest)};
  return {magnitude(own.largest), -magnitude(own.low), magnitude(own.high)};
}

// `scale` is the token's or the stored one, for a rounding without groups.
NYBBLE_DEVICE void round_by_any_rule(const Prologue& args, GroupScale scale, int row, int first, Chunk& chunk) {
  const ActivationRounding& rounding = args.rounding;
  if (rounding.group > 0) {
    Extent own;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) own.add(chunk.values[j]);
    scale = rounding.scale(
        joined(rounding, own, [&](uint32_t bits) { return reduce_lanes(bits, rounding.group / kChunk, Larger()); }));
  }
  if (args.group_scales != nullptr && first % kByteStepInputs == 0 && first < args.output.stride)
    args.group_scales[first / kByteStepInputs * args.group_scales_stride + row] = scale.block;
  const float factor = rounding.group > 0 && args.group_scales == nullptr ? scale.block : 1;
  // store_bytes() rounds to E4M3 in one instruction.
  if (args.output.type == Element::kE4M3 && rounding.element == Element::kE4M3 && !is_mx(rounding)) {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) chunk.values[j] /= scale.step;
  } else {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) chunk.values[j] = rounding.quantize(chunk.values[j], scale) * factor;
  }
}

// Adds in one order whatever kHeld is: each 32 chunks, and then those sums.
template <int kHeld>
NYBBLE_DEVICE float sum_of_squares(const Chunk (&chunks)[kHeld]) {
  __shared__ float parts[kWarp];
  const int warps = blockDim.x / kWarp;
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const float part = reduce_lanes(add_squares(chunks[i], 0), kWarp, Add());
    if (lane == 0) parts[i * warps + threadIdx.x / kWarp] = part;
  }
  __syncthreads();
  return reduce_lanes(lane < kHeld * warps ? parts[lane] : 0, kWarp, Add());
}

// For a plain prologue of whole chunks. A thread reads kHeld of them at once, and they stay in its registers.
// `kBytes` is how they are stored, and `kRoundsToBytes` that they are rounded to plain bytes and not to MX.
template <int kHeld, bool kBytes, bool kRoundsToBytes>
__global__ void __launch_bounds__(kMaxThreads) plain_prologue(const __grid_constant__ Prologue args) {
  const int row = blockIdx.x;
  const float* gains = args.constants.gains;
  const auto for_own_chunks = [&](const auto& action) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      action(i, static_cast<int>((blockIdx.y * kHeld + i) * blockDim.x + threadIdx.x) * kChunk);
  };
  let_next_kernel_start();
  Chunk own_gains = {};
  const auto fetch_gains = [&](int /*i*/, int first) {
    if (gains != nullptr && first < args.input.columns) own_gains = load_floats(gains + first);
  };
  if (kHeld == 1) for_own_chunks(fetch_gains);
  wait_for_last_kernel();
  Chunk chunks[kHeld];
  for_own_chunks([&](int i, int first) {
    chunks[i] = first < args.input.columns ? load_whole_chunk(args.input, row, first) : Chunk{};
  });

  if (args.normalizes) {
    const float inverse_norm = inverse_root_mean(args, sum_of_squares(chunks));
    for_own_chunks([&](int i, int /*first*/) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) chunks[i].values[j] *= inverse_norm;
    });
  }
  if (gains != nullptr) {
    for_own_chunks([&](int i, int first) {
      if (kHeld > 1) fetch_gains(i, first);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) chunks[i].values[j] *= own_gains.values[j];
    });
  }
  if (args.sylvester > 1 || args.constants.rotation_factor != 1)
    for_own_chunks([&](int i, int /*first*/) { multiply_by_sylvester(args, chunks[i]); });

  float step = args.rounding.stored_scale;
  if ((kBytes || kRoundsToBytes) && args.token_scales != nullptr) {
    uint32_t largest = 0;
    for_own_chunks([&](int i, int /*first*/) { largest = max(largest, largest_bits(chunks[i])); });
    largest = reduce_block(largest, 0U, Larger());
    step = !kRoundsToBytes ? base_of_token(bits_float(largest)) : byte_step(args, largest);
    const bool is_stored = args.rounding.rule == ScaleRule::kStatic && !isnan(step);
    if (threadIdx.x == 0) args.token_scales[row] = is_stored ? 1 : step;
  }
  for_own_chunks([&](int i, int first) {
    if (!kRoundsToBytes && args.rounds) round_to_mx(args, chunks[i]);
    if constexpr (!kBytes) {
      if (kRoundsToBytes) round_to_bytes_in_bf16(args, step, chunks[i]);
      store_chunk(args.output, row, first, chunks[i]);
    } else {
      const float own_step = !kRoundsToBytes ? step : round_to_bytes(args, step, true, chunks[i]);
      if (kRoundsToBytes && args.group_scales != nullptr && first % kByteStepInputs == 0 && first < args.output.stride)
        args.group_scales[first / kByteStepInputs * args.group_scales_stride + row] = own_step;
      store_bytes(args.output, args.output.type, row, first, chunks[i], kRoundsToBytes ? 1 : __frcp_rn(step));
    }
  });
}

template <int kHeld>
auto* plain_kernel(bool bytes, bool rounds_to_bytes) {
  if (rounds_to_bytes) return bytes ? plain_prologue<kHeld, true, true> : plain_prologue<kHeld, false, true>;
  return bytes ? plain_prologue<kHeld, true, false> : plain_prologue<kHeld, false, false>;
}

template <bool kWholeRows, bool kBytes = false>
__global__ void __launch_bounds__(kWholeRows ? kMaxThreads : kSplitThreads) any_prologue(Prologue args) {
  const int row = blockIdx.x;
  const int input_row = row / args.rows_an_input;
  const int own = (blockIdx.y * blockDim.x + threadIdx.x) * kChunk;
  const int stride = blockDim.x * kChunk;
  // Whole warps stay in the loops, since they shuffle.
  const int end = kWholeRows ? round_up(args.input.columns, kWarp * kChunk) : own + 1;
  let_next_kernel_start();
  if (args.of_experts != nullptr) {
    wait_for_last_kernel();
    args.constants = args.of_experts[args.choices[row]];
    args.rounding.stored_scale = args.constants.stored_scale;
    args.rounding.stored_zero = args.constants.stored_zero;
  }
  const Chunk own_gains = load_gains(args, own);
  wait_for_last_kernel();
  const auto load = [&](int first) {
    return args.constants.order != nullptr ? gather_chunk(args.input, args.constants.order, input_row, first)
                                           : load_chunk(args.input, input_row, first);
  };
  // Most rows have one chunk a thread, which is read once.
  const Chunk own_inputs = load(own);
  const auto inputs_at = [&](int first) { return !kWholeRows || first == own ? own_inputs : load(first); };

  float inverse_norm = 1;
  if (kWholeRows && args.normalizes) {
    float squares = 0;
#pragma unroll 1
    for (int first = own; first < end; first += stride) {
      squares = add_squares(inputs_at(first), squares);
    }
    inverse_norm = inverse_root_mean(args, reduce_block(squares, 0.0F, Add()));
  }
  const auto transformed_at = [&](int first) {
    Chunk chunk = inputs_at(first);
    const Chunk gains = !kWholeRows || first == own ? own_gains : load_gains(args, first);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk.values[i] = chunk.values[i] * inverse_norm * gains.values[i];
    multiply_by_sylvester(args, chunk);
    return chunk;
  };

  GroupScale scale{args.rounding.stored_scale, static_cast<float>(args.rounding.stored_zero)};
  float inverse_base = 1;
  if (kWholeRows && args.token_scales != nullptr) {
    Extent extent;
#pragma unroll 1
    for (int first = own; first < end; first += stride) {
      const Chunk chunk = transformed_at(first);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) extent.add(chunk.values[j]);
    }
    const auto largest_in_block = [](uint32_t bits) { return reduce_block(bits, 0U, Larger()); };
    if (args.rounding.group > 0) {
      scale.block = base_of_token(bits_float(largest_in_block(float_bits(extent.largest))));
      inverse_base = __frcp_rn(scale.block);
    } else {
      scale = args.rounding.scale(joined(args.rounding, extent, largest_in_block));
    }
    if (threadIdx.x == 0) args.token_scales[row] = scale.block;
  }

#pragma unroll 1
  for (int first = own; first < end; first += stride) {
    Chunk chunk = transformed_at(first);
    if (args.rounds) round_by_any_rule(args, scale, row, first, chunk);
    kBytes ? store_bytes(args.output, args.output.type, row, first, chunk, inverse_base)
           : store_chunk(args.output, row, first, chunk);
    if (!kWholeRows) break;
  }
}

// A thread takes one output of kRows rows, so that each entry of the matrix serves them all.
template <int kRows>
__global__ void __launch_bounds__(128) mix(const PrologueArgs before, const Matrix to, int dense, int rows) {
  let_next_kernel_start();
  wait_for_last_kernel();
  const Matrix& from = before.output;
  const int output = blockIdx.y * blockDim.x + threadIdx.x;
  if (output >= from.columns) return;
  const int column = output / before.sylvester % dense;
  const int first_row = blockIdx.x * kRows;
  const float* matrix =
      before.of_experts == nullptr ? before.constants.matrix : before.of_experts[before.choices[first_row]].matrix;
  float sums[kRows] = {};
#pragma unroll 8
  for (int i = 0; i < dense; ++i) {
    const float entry = __ldg(matrix + static_cast<size_t>(i) * dense + column);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      sums[r] =
          fmaf(from.row<float>(min(first_row + r, rows - 1))[output + (i - column) * before.sylvester], entry, sums[r]);
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first_row + r < rows) to.row<float>(first_row + r)[output] = sums[r];
  }
}

}  // namespace

cudaError_t launch_prologue(const Queue& queue, const PrologueArgs& args, int rows) {
  bool whole_rows = args.normalizes || args.token_scales != nullptr;
  const bool bytes = bit_width(args.output.type) == 8;
  const int chunks = args.output.stride / kChunk;
  // Many rows go faster in small blocks, whose waits overlap.
  const bool many = rows > 2 * queue.multiprocessors;
  const auto launch_blocks = [&](auto* kernel, int held, int max_threads) {
    const int threads = std::min(whole_rows ? max_threads : kSplitThreads, round_up(ceil_div(chunks, held), kWarp));
    return launch(queue, kernel, dim3(rows, whole_rows ? 1 : ceil_div(chunks, held * threads)), threads, 0,
                  Prologue(args));
  };
  constexpr int kMaxHeld = 4;
  const bool fits = !whole_rows || chunks <= kMaxThreads * (args.normalizes ? 1 : kMaxHeld);
  if (is_plain(args) && args.input.columns % kChunk == 0 && fits) {
    const bool to_bytes = args.rounds && is_plain_byte(args.rounding);
    if (many || (whole_rows && chunks > kMaxThreads))
      return launch_blocks(plain_kernel<kMaxHeld>(bytes, to_bytes), kMaxHeld, kMaxThreads);
    return launch_blocks(plain_kernel<1>(bytes, to_bytes), 1, kMaxThreads);
  }
  whole_rows = whole_rows || bytes;
  // Here a block's size sets the order of a norm's sum.
  const int max_threads = many && !(args.normalizes && queue.batch_invariant) ? 256 : kMaxThreads;
  return launch_blocks(bytes ? any_prologue<true, true> : (whole_rows ? any_prologue<true> : any_prologue<false>), 1,
                       max_threads);
}

cudaError_t launch_mix(const Queue& queue, const PrologueArgs& before, const Matrix& to, int dense, int rows) {
  const bool shared = before.of_experts == nullptr;
  return launch(queue, shared ? mix<4> : mix<1>, dim3(ceil_div(rows, shared ? 4 : 1), ceil_div(to.columns, 128)), 128,
                0, before, to, dense, rows);
}

}  // namespace nybble::cuda
