// The quantizers on their own, which give the host's bits. A thread searches for the scale of a group of weights, whose
// codes start on a byte's border. A warp rounds a group of activations.

#include "backends/cuda/device/primitives.cuh"
#include "backends/cuda/quantizer_launches.h"
#include "formats/scale_search.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 128;

struct Group {
  Matrix matrix;
  int row;
  Range columns;

  NYBBLE_SHARED size_t size() const { return columns.end - columns.begin; }
  NYBBLE_SHARED float operator[](size_t index) const {
    return matrix.get(row, columns.begin + static_cast<int>(index));
  }
};

// Groups are numbered along the rows. A `width` of 0 makes each row one.
NYBBLE_DEVICE Group group_number(size_t number, const Matrix& matrix, int width) {
  if (width == 0) width = matrix.columns;
  const int groups = ceil_div(matrix.columns, width);
  const int first = static_cast<int>(number % groups) * width;
  return {matrix, static_cast<int>(number / groups), {first, min(matrix.columns, first + width)}};
}

NYBBLE_DEVICE size_t thread_number() { return size_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ void find_largest(const Matrix weights, float* largest) {
  wait_for_last_kernel();
  float own = 0;
  for (int column = threadIdx.x; column < weights.columns; column += kThreads)
    own = larger_magnitude(own, weights.get(blockIdx.x, column));
  const uint32_t bits = __reduce_max_sync(kAllLanes, float_bits(own));
  if (threadIdx.x % kWarp == 0) atomicMax(reinterpret_cast<uint32_t*>(largest), bits);
}

__global__ void make_outer_scale(float* largest) {
  wait_for_last_kernel();
  *largest = scale_search::outer_scale_for(*largest);
}

__global__ void quantize(const Matrix weights, const PackedMatrix packed) {
  wait_for_last_kernel();
  const WeightFormat format = packed.format;
  const Group group = group_number(thread_number(), weights, format.group);
  if (group.row >= packed.rows) return;
  const GroupScale scale = scale_search::choose(format, packed.outer_scale != nullptr ? *packed.outer_scale : 1, group);
  packed.set_scale(thread_number(), scale.block, static_cast<uint8_t>(scale.zero));
  const float inverse = 1 / scale.step;
  put_fields(packed.row_codes(group.row) + field_bytes(group.columns.begin, format.element), format.element,
             static_cast<int>(group.size()), [&](int index) -> uint32_t {
               const float scaled = group[index] * inverse;
               if (!is_integer(format.element)) return minifloat(format.element).encode(scaled);
               return scale_search::nearest_code(scaled, scale.zero, scale_search::top_code_of(format.element));
             });
}

__global__ void round_groups(const ActivationRounding rounding, const Matrix from, const Matrix to, int rows) {
  wait_for_last_kernel();
  const Group group = group_number(thread_number() / kWarp, from, rounding.group);
  if (group.row >= rows) return;
  const int lane = threadIdx.x % kWarp;
  Extent extent;
  for (size_t i = lane; i < group.size(); i += kWarp) extent.add(group[i]);
  const GroupScale scale =
      rounding.scale({bits_float(__reduce_max_sync(kAllLanes, float_bits(extent.largest))),
                      -reduce_lanes(-extent.low, kWarp, Larger()), reduce_lanes(extent.high, kWarp, Larger())});
  for (int i = lane; i < group.size(); i += kWarp)
    to.set(group.row, group.columns.begin + i, rounding.quantize(group[i], scale) * scale.step);
}

unsigned blocks_for(size_t threads) { return ceil_div(threads, size_t{kThreads}); }

}  // namespace

cudaError_t launch_quantize(const Queue& queue, const Matrix& weights, const PackedMatrix& packed) {
  cudaError_t status = cudaSuccess;
  if (packed.format.has_outer_scale()) {
    status = cudaMemsetAsync(packed.outer_scale, 0, sizeof(float), queue.stream);
    if (status == cudaSuccess)
      status = launch(queue, find_largest, packed.rows, kThreads, 0, weights, packed.outer_scale);
    if (status == cudaSuccess) status = launch(queue, make_outer_scale, 1, 1, 0, packed.outer_scale);
  }
  if (status != cudaSuccess) return status;
  return launch(queue, quantize, blocks_for(packed.group_index(packed.rows, 0)), kThreads, 0, weights, packed);
}

cudaError_t launch_round(const Queue& queue, const ActivationRounding& rounding, const Matrix& from, const Matrix& to,
                         int rows) {
  const size_t groups = rounding.group == 0 ? 1 : ceil_div(from.columns, rounding.group);
  return launch(queue, round_groups, blocks_for(groups * rows * kWarp), kThreads, 0, rounding, from, to, rows);
}

}  // namespace nybble::cuda
