// The prologue of a GEMM: RMS norm, prescale, rotation and activation rounding, from the layer's input to rows of bf16,
// or of bytes with their scales. A thread takes eight inputs at a time. Where a statistic of the whole row is needed,
// one block takes the row; otherwise blocks split it. Latency bounds a few rows, and memory many.

#include <algorithm>

#include "backends/cuda/device/input_chunks.cuh"

namespace nybble::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxRoundingThreads = 640;
constexpr int kSplitThreads = 128;
constexpr int kMaxHeld = 4;  // chunks in a thread's registers

// Zeros past the end of the row.
NYBBLE_DEVICE Chunk load_chunk(const Matrix& matrix, int row, int first) {
  Chunk chunk = PendingChunk(matrix, row, first).values(matrix);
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

// Rounds the values, times `factor`, to the nearest int8, or else E4M3.
NYBBLE_DEVICE uint2 bytes_of(Element type, const Chunk& chunk, float factor) {
  const auto four_integers = [&](int i) {
    const auto code = [&](int j) { return __float2int_rn(chunk.values[i + j] * factor); };
    uint32_t codes;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(codes) : "r"(code(3)), "r"(code(2)));
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(codes) : "r"(code(1)), "r"(code(0)));
    return codes;
  };
  const auto two_floats = [&](int i) { return encode_e4m3(chunk.values[i] * factor, chunk.values[i + 1] * factor); };
  const auto four_floats = [&](int i) { return __byte_perm(two_floats(i), two_floats(i + 2), 0x5410); };
  return interleaved(type == Element::kInt8 ? uint2{four_integers(0), four_integers(4)}
                                            : uint2{four_floats(0), four_floats(4)});
}

NYBBLE_DEVICE void store_bytes(const Matrix& matrix, int row, int first, const Chunk& chunk, float factor) {
  const uint2 bytes = bytes_of(matrix.type, chunk, factor);
  if (first < matrix.stride) *reinterpret_cast<uint2*>(matrix.row<uint8_t>(row) + first) = bytes;
}

// Values that E2M1 holds. Scaled to the foot of E4M3's range, each has its three bits in the middle of a byte.
NYBBLE_DEVICE void store_nibbles(const Matrix& matrix, int row, int first, const Chunk& chunk) {
  const uint2 bytes = bytes_of(Element::kE4M3, chunk, 0x1p-6F);
  const auto two_bytes = [](uint32_t four) {
    const uint32_t nibbles = (four >> 2 & 0x07070707) | (four >> 4 & 0x08080808);
    return nibbles | nibbles >> 4;
  };
  if (first >= matrix.stride) return;
  static_cast<uint32_t*>(matrix.data)[(static_cast<size_t>(row) * matrix.stride + first) / kChunk] =
      __byte_perm(two_bytes(bytes.x), two_bytes(bytes.y), 0x6420);
}

// As its byte of the tile's word.
NYBBLE_DEVICE void store_block_scale(const Prologue& args, int row, int first, float scale) {
  if (first % args.rounding.group != 0 || first >= args.output.stride) return;
  auto* word = reinterpret_cast<uint8_t*>(args.group_scales + first / kTileInputs * args.group_scales_stride + row);
  word[first % kTileInputs / args.rounding.group] =
      args.rounds_to_mx ? float_bits(scale) >> 23 : encode_e4m3(scale, 0) & 0x7F;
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
  if (has_block_scales(args)) {
    store_block_scale(args, row, first, scale.block);
  } else if (args.group_scales != nullptr && first % kByteStepInputs == 0 && first < args.output.stride) {
    args.group_scales[first / kByteStepInputs * args.group_scales_stride + row] = scale.block;
  }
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

// Writes the scale of a token, and returns the step for its values.
NYBBLE_DEVICE float keep_step(const Prologue& args, int row, float step) {
  const bool is_stored = args.rounding.rule == ScaleRule::kStatic && !isnan(step);
  if (threadIdx.x == 0) args.token_scales[row] = is_stored ? 1 : step;
  return step;
}

// To plain bytes, which without `kBytes` are stored as bf16.
template <bool kBytes>
NYBBLE_DEVICE void round_and_store(const Prologue& args, float step, int row, int first, Chunk& chunk) {
  if constexpr (!kBytes) {
    round_to_bytes_in_bf16(args, step, chunk);
    return store_chunk(args.output, row, first, chunk);
  }
  step = round_to_bytes(args, step, true, chunk);
  if (args.group_scales != nullptr && first % kByteStepInputs == 0 && first < args.output.stride)
    args.group_scales[first / kByteStepInputs * args.group_scales_stride + row] = step;
  store_bytes(args.output, row, first, chunk, 1);
}

// Only rounds bf16 to plain bytes, as before the output and down GEMMs. The values stay packed until their turn, so
// that a multiprocessor holds several long rows, whose waits overlap. Few rows are shared out over blocks in z, each of
// which finds the row's scale by itself.
template <bool kBytes>
__global__ void __launch_bounds__(kMaxRoundingThreads, 2) rounding_prologue(const __grid_constant__ Prologue args) {
  const int row = blockIdx.x;
  const auto first_of = [&](int i) {
    return static_cast<int>((blockIdx.y * kMaxHeld + i) * blockDim.x + threadIdx.x) * kChunk;
  };
  let_next_kernel_start();
  wait_for_last_kernel();
  uint4 held[kMaxHeld] = {};
#pragma unroll
  for (int i = 0; i < kMaxHeld; ++i) {
    if (first_of(i) < args.input.columns)
      held[i] = *reinterpret_cast<const uint4*>(args.input.row<uint16_t>(row) + first_of(i));
  }
  float step = args.rounding.stored_scale;
  if (args.token_scales != nullptr) {
    __nv_bfloat162 two = as_pair(0);
#pragma unroll
    for (int i = 0; i < kMaxHeld; ++i) {
      const auto larger = [&](uint32_t pair) { two = __hmax2_nan(two, __habs2(as_pair(pair))); };
      larger(held[i].x), larger(held[i].y), larger(held[i].z), larger(held[i].w);
    }
    const uint32_t own = max(as_bits(two) << 16, as_bits(two) & 0xFFFF0000);
    step = keep_step(args, row, byte_step(args, reduce_block(own, 0U, Larger())));
  }
#pragma unroll
  for (int i = 0; i < kMaxHeld; ++i) {
    if (gridDim.z > 1 && blockIdx.z != i) continue;
    Chunk chunk = widened(held[i]);
    round_and_store<kBytes>(args, step, row, first_of(i), chunk);
  }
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
  if (!args.is_beside_last) wait_for_last_kernel();
  PendingChunk pending[kHeld];
  for_own_chunks([&](int i, int first) { pending[i] = PendingChunk(args.input, row, first); });
  Chunk chunks[kHeld];
  for_own_chunks([&](int i, int /*first*/) { chunks[i] = pending[i].values(args.input); });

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
    step = keep_step(args, row, !kRoundsToBytes ? base_of_token(bits_float(largest)) : byte_step(args, largest));
  }
  for_own_chunks([&](int i, int first) {
    if constexpr (kRoundsToBytes) {
      round_and_store<kBytes>(args, step, row, first, chunks[i]);
    } else {
      if (args.rounds_to_mx) round_to_mx(args, chunks[i]);
      if (!kBytes && args.rounds_to_nvfp4) round_to_nvfp4(args, chunks[i]);
      kBytes ? store_bytes(args.output, row, first, chunks[i], __frcp_rn(step))
             : store_chunk(args.output, row, first, chunks[i]);
    }
  });
  // The next kernel waits for this one alone, which therefore may not end before the last.
  if (args.is_beside_last && blockIdx.x == 0 && threadIdx.x == 0) wait_for_last_kernel();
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
    if (kBytes && args.output.type == Element::kE2M1) {
      store_nibbles(args.output, row, first, chunk);
    } else {
      kBytes ? store_bytes(args.output, row, first, chunk, inverse_base) : store_chunk(args.output, row, first, chunk);
    }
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

bool only_rounds(const PrologueArgs& args) {
  return args.input.type == Element::kBF16 && !args.normalizes && args.constants.gains == nullptr &&
         args.sylvester == 1 && args.constants.rotation_factor == 1;
}

}  // namespace

cudaError_t launch_prologue(const Queue& queue, const PrologueArgs& args, int rows) {
  bool whole_rows = args.normalizes || args.token_scales != nullptr;
  const bool bytes = bit_width(args.output.type) <= 8;
  const int chunks = args.output.stride / kChunk;
  // Many rows go faster in small blocks, whose waits overlap.
  const bool many = rows > 2 * queue.multiprocessors;
  const auto launch_blocks = [&](auto* kernel, int held, int max_threads, int shares = 1) {
    const int threads = std::min(whole_rows ? max_threads : kSplitThreads, round_up(ceil_div(chunks, held), kWarp));
    return launch(queue, kernel, dim3(rows, whole_rows ? 1 : ceil_div(chunks, held * threads), shares), threads, 0,
                  Prologue(args));
  };
  const bool fits = !whole_rows || chunks <= kMaxThreads * (args.normalizes ? 1 : kMaxHeld);
  if (is_plain(args) && !has_block_scales(args) && args.input.columns % kChunk == 0 && fits) {
    const bool to_bytes = args.rounds && is_plain_byte(args.rounding);
    const bool holds_several = many || (whole_rows && chunks > kMaxThreads);
    if (holds_several && to_bytes && only_rounds(args) && (!whole_rows || chunks <= kMaxRoundingThreads * kMaxHeld)) {
      return launch_blocks(bytes ? rounding_prologue<true> : rounding_prologue<false>, kMaxHeld, kMaxRoundingThreads,
                           kMaxHeld * rows <= queue.multiprocessors ? kMaxHeld : 1);
    }
    if (holds_several) return launch_blocks(plain_kernel<kMaxHeld>(bytes, to_bytes), kMaxHeld, kMaxThreads);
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
