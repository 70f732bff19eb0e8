// The prologue of the CPU's GEMMs, for one row in fp32: the norm, a fast Walsh-Hadamard transform, the rotation's dense
// factor, and the reordering. The row moves between two halves of a thread's scratch, which stay in cache, so
// arithmetic bounds it.

#include "backends/cpu/input_stage.h"

#include "backends/cpu/packing.h"
#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/input_stage.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// The fast transform: first between the lanes of a vector, then between vectors.
void multiply_by_sylvester(int size, float* values, int count) {
  for (int distance = 1; distance < std::min(size, kLanes); distance *= 2) {
    const Ints bit = hn::Set(kI32, distance);
    const auto partners = hn::IndicesFromVec(kF32, hn::Xor(hn::Iota(kI32, 0), bit));
    const Floats signs =
        hn::IfThenElse(hn::RebindMask(kF32, hn::TestBit(hn::Iota(kI32, 0), bit)), hn::Set(kF32, -1), hn::Set(kF32, 1));
    for (int i = 0; i < count; i += kLanes) {
      const Floats x = hn::Load(kF32, values + i);
      hn::Store(hn::MulAdd(x, signs, hn::TableLookupLanes(x, partners)), kF32, values + i);
    }
  }
  for (int distance = kLanes; distance < size; distance *= 2) {
    for (int first = 0; first < count; first += 2 * distance) {
      for (float* low = values + first; low < values + first + distance; low += kLanes) {
        const Floats a = hn::Load(kF32, low);
        const Floats b = hn::Load(kF32, low + distance);
        hn::Store(hn::Add(a, b), kF32, low);
        hn::Store(hn::Sub(a, b), kF32, low + distance);
      }
    }
  }
}

// For a dense factor alone: lanes are columns of the matrix. What is written past a block, the next one overwrites.
void mix_values(const InputStage& stage, const float* from, float* to) {
  for (int block = 0; block < stage.inputs; block += stage.dense) {
    for (int column = 0; column < stage.dense; column += kPanelVectors * kLanes) {
      Floats sums[kPanelVectors] = {hn::Zero(kF32), hn::Zero(kF32), hn::Zero(kF32), hn::Zero(kF32)};
      const float* entries = stage.matrix.data() + column;
      for (int i = 0; i < stage.dense; ++i, entries += stage.matrix_stride) {
        const Floats x = hn::Set(kF32, from[block + i]);
        NYBBLE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[v] = hn::MulAdd(x, hn::LoadU(kF32, entries + v * kLanes), sums[v]);
      }
      NYBBLE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) hn::StoreU(sums[v], kF32, to + block + column + v * kLanes);
    }
  }
}

// For a dense factor over runs of whole vectors, or one of a single entry.
void mix_runs(const InputStage& stage, const float* from, float* to) {
  const int run = stage.sylvester;
  for (int at = 0; at < stage.inputs; at += kLanes) {
    const int column = at / run % stage.dense;
    const float* first = from + at - column * run;
    Floats sum = hn::Zero(kF32);
    for (int i = 0; i < stage.dense; ++i) {
      sum = hn::MulAdd(hn::Load(kF32, first + i * run), hn::Set(kF32, stage.matrix[i * stage.matrix_stride + column]),
                       sum);
    }
    hn::Store(sum, kF32, to + at);
  }
}

float* run_stage(const InputStage& stage, const float* row, float* scratch) {
  float* values = scratch;
  float* spare = scratch + stage.stride;
  const auto pad = [&] { std::fill(values + stage.inputs, values + round_up(stage.inputs, kBlockInputs), 0.0F); };
  std::copy_n(row, stage.inputs, values);
  pad();
  if (stage.norm_epsilon) {
    normalize(values, stage.inputs, stage.gains.data(), *stage.norm_epsilon);
  } else {
    for (size_t i = 0; i < stage.gains.size(); ++i) values[i] *= stage.gains[i];
  }
  if (stage.dense > 0) {
    multiply_by_sylvester(stage.sylvester, values, stage.inputs);
    (stage.sylvester == 1 ? mix_values : mix_runs)(stage, values, spare);
    std::swap(values, spare);
  }
  if (!stage.order.empty()) {
    for (int i = 0; i < stage.inputs; ++i) spare[i] = values[stage.order[i]];
    std::swap(values, spare);
  }
  pad();
  return values;
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

InputStage::InputStage(const Simd& simd, const LinearLayer& layer)
    : inputs(layer.problem.inputs),
      stride(round_up(inputs, kBlockInputs) + kPanelVectors * simd.lanes),
      gains(layer.input_gains()),
      order(layer.problem.scheme.transform.order),
      run(NYBBLE_FOR_TARGET(simd.target, run_stage)) {
  if (layer.norm) norm_epsilon = layer.norm->epsilon;
  if (!gains.empty()) gains.resize(round_up(inputs, kBlockInputs));
  std::optional<Rotation> rotation = layer.problem.scheme.transform.rotation;
  if (!rotation) return;
  if (rotation->dense() > 1 && rotation->sylvester() < simd.lanes) rotation = rotation->with_sylvester_up_to(1);
  sylvester = rotation->sylvester();
  dense = rotation->dense();
  matrix_stride = round_up(dense, kPanelVectors * simd.lanes);
  matrix.resize(size_t{1} * dense * matrix_stride);
  for (size_t row = 0; row < dense; ++row)
    std::copy_n(&rotation->matrix()[row * dense], dense, &matrix[row * matrix_stride]);
}

}  // namespace nybble::cpu
#endif
