// The causal convolution, Mamba-2's scan and Kimi delta attention. A task takes one head, or one run of channels, of a
// sequence through all its rows, with the same operations for each, so neither threads nor chunks change a bit.
//
// A head's matrix is [key][channel]. A token reads it from wherever the last one left it, and writes it to its slot or
// else to the thread's scratch, a strip of channels at a time. Memory bounds a decode step, and the first-level cache's
// stores a prompt.

#include <algorithm>

#include "backends/cpu/op_kernels.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/kimi_delta_rule/kimi_delta_rule.h"
#include "ops/selective_scan/selective_scan.h"

#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/recurrences.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStripVectors = 4;

class ConvKernel final : public StatefulKernel<CausalConvOp> {
 public:
  ConvKernel(const Context& own, const OpProblem& problem) : StatefulKernel(own, problem), weights_(op().biases) {
    const int channels = op().channels();
    weights_.resize(size_t{1} * (1 + op().taps) * channels);
    for (size_t i = 0; i < op().weights.size(); ++i)
      weights_[(1 + i % op().taps) * channels + i / op().taps] = op().weights[i];
  }

  void apply(const OpCall& call) override {
    const int runs = ceil_div(op().channels(), kRun);
    const int sequences = static_cast<int>(context().backend.step().sequences.size());
    context().backend.pool().run(sequences * runs,
                                 [&](int task, int) HWY_ATTR { convolve(call, task / runs, task % runs * kRun); });
  }

 private:
  static constexpr int kRun = 512;

  void convolve(const OpCall& call, int sequence, int first) const {
    const Step& step = context().backend.step();
    const SequenceSpan& span = step.sequences[sequence];
    const int channels = op().channels();
    const int count = std::min(kRun, channels - first);
    const int past = op().taps - 1;
    // A row may store into the slot that the next ones still need.
    std::array<std::array<float, kRun>, CausalConvOp::kMaxTaps> loaded{};
    std::array<const float*, CausalConvOp::kMaxTaps> window{};
    for (int tap = 0; tap < past; ++tap) {
      if (step.loaded_slots[sequence] >= 0)
        std::copy_n(slot(step.loaded_slots[sequence]) + tap * channels + first, count, loaded[tap].begin());
      window[tap] = loaded[tap].data();
    }
    for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
      window[past] = call.inputs[0].row<float>(row) + first;
      for (int i = 0; i < count; i += kLanes) {
        const float* weights = &weights_[first + i];
        Floats sum = hn::LoadU(kF32, weights);
        for (int tap = 0; tap <= past; ++tap)
          sum = hn::MulAdd(hn::LoadU(kF32, window[tap] + i), hn::LoadU(kF32, weights + (1 + tap) * channels), sum);
        hn::StoreU(silu(sum), kF32, call.output.row<float>(row) + first + i);
      }
      std::shift_left(window.begin(), window.end(), 1);
      for (int tap = 0; tap < past && step.stored_slots[row] >= 0; ++tap)
        std::copy_n(window[tap], count, slot(step.stored_slots[row]) + tap * channels + first);
    }
  }

  std::vector<float> weights_;  // the biases, and then those of each tap
};

// Where a token finds its head's matrix, and leaves it. The two may be the same.
struct HeadState {
  const float* from;
  float* to;
  int keys;
  int channels;
};

// Gives each entry of kVectors vectors of channels its row's decay, and adds the row's key times `writes`. Leaves in
// `writes` what the queries then read.
template <int kVectors>
HWY_INLINE void update_strip(const HeadState& state, int first, const float* decays, const float* keys,
                             const float* queries, Floats (&writes)[kVectors]) {
  Floats sums[kVectors];
  NYBBLE_UNROLL
  for (Floats& sum : sums) sum = hn::Zero(kF32);
  for (int i = 0; i < state.keys; ++i) {
    const Floats decay = hn::Set(kF32, decays[i]);
    const Floats key = hn::Set(kF32, keys[i]);
    const Floats query = hn::Set(kF32, queries[i]);
    NYBBLE_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const int at = i * state.channels + first + j * kLanes;
      const Floats entry = hn::MulAdd(key, writes[j], hn::Mul(decay, hn::LoadU(kF32, state.from + at)));
      hn::StoreU(entry, kF32, state.to + at);
      sums[j] = hn::MulAdd(entry, query, sums[j]);
    }
  }
  NYBBLE_UNROLL
  for (int j = 0; j < kVectors; ++j) writes[j] = sums[j];
}

// `OwnOp` has a matrix of `keys` by `channels` for each of its heads.
template <typename OwnOp>
class MatrixKernel : public StatefulKernel<OwnOp> {
 public:
  MatrixKernel(const Context& own, const OpProblem& problem, int keys, int channels)
      : StatefulKernel<OwnOp>(own, problem), keys_(keys), channels_(channels) {
    own.workspace.reserve(0, sizeof(float) * keys * channels);
  }

  void apply(const OpCall& call) final {
    const Context& own = this->context();
    const Step& step = own.backend.step();
    const int floats = keys_ * channels_;
    const int heads = static_cast<int>(this->op().state_floats() / floats);
    const int sequences = static_cast<int>(step.sequences.size());
    own.work.bytes += static_cast<double>(sizeof(float) * sequences * heads * floats);
    own.backend.pool().run(sequences * heads, [&](int task, int worker) {
      const int head = task % heads;
      const SequenceSpan& span = step.sequences[task / heads];
      float* const scratch = own.workspace.of_worker(worker);
      const auto matrix_in = [&](int32_t index) { return index < 0 ? scratch : this->slot(index) + head * floats; };
      float* matrix = matrix_in(step.loaded_slots[task / heads]);
      if (matrix == scratch) std::fill_n(scratch, floats, 0.0F);
      for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
        const float* from = std::exchange(matrix, matrix_in(step.stored_slots[row]));
        advance(call, row, head, {from, matrix, keys_, channels_});
      }
    });
  }

 private:
  virtual void advance(const OpCall& call, int row, int head, const HeadState& state) const = 0;

  int keys_;
  int channels_;
};

// Calls `body` with each strip's first channel, and an array of as many vectors as the strip has.
HWY_INLINE void for_each_strip(int channels, const auto& body) {
  for (int first = 0; first < channels; first += kStripVectors * kLanes) {
    with_constant<kStripVectors>((channels - first) / kLanes, [&](auto count) HWY_ATTR {
      Floats vectors[decltype(count)::value];
      body(first, vectors);
    });
  }
}

class ScanKernel final : public MatrixKernel<SelectiveScanOp> {
 public:
  ScanKernel(const Context& own, const OpProblem& problem, const ScanShape& shape)
      : MatrixKernel(own, problem, shape.state_dim, shape.head_dim) {}

 private:
  void advance(const OpCall& call, int row, int head, const HeadState& state) const override {
    const ScanShape& shape = op().shape;
    const float* x = call.inputs[0].row<float>(row) + head * shape.head_dim;
    const float* b =
        call.inputs[0].row<float>(row) + shape.channels() + head / (shape.heads / shape.groups) * shape.state_dim;
    const float* z = call.inputs[2].row<float>(row) + head * shape.head_dim;
    float* output = call.output.row<float>(row) + head * shape.head_dim;
    const double time = op().time_step(head, call.inputs[1].row<float>(row)[head]);
    std::array<float, SelectiveScanOp::kMaxStateDim> decays;
    decays.fill(static_cast<float>(std::exp(-op().heads[head].rate * time)));
    for_each_strip(shape.head_dim, [&]<int kVectors>(int first, Floats(&vectors)[kVectors]) HWY_ATTR {
      NYBBLE_UNROLL
      for (int j = 0; j < kVectors; ++j)
        vectors[j] = hn::Mul(hn::LoadU(kF32, x + first + j * kLanes), hn::Set(kF32, static_cast<float>(time)));
      update_strip(state, first, decays.data(), b, b + shape.groups * shape.state_dim, vectors);
      NYBBLE_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const int at = first + j * kLanes;
        const Floats sum = hn::MulAdd(hn::LoadU(kF32, x + at), hn::Set(kF32, op().heads[head].skip), vectors[j]);
        hn::StoreU(hn::Mul(sum, silu(hn::LoadU(kF32, z + at))), kF32, output + at);
      }
    });
  }
};

class KimiKernel final : public MatrixKernel<KimiDeltaRuleOp> {
 public:
  KimiKernel(const Context& own, const OpProblem& problem, int dim) : MatrixKernel(own, problem, dim, dim) {}

 private:
  static float inverse_length(const float* values, int count) {
    Floats squares = hn::Zero(kF32);
    for (int i = 0; i < count; i += kLanes)
      squares = hn::MulAdd(hn::LoadU(kF32, values + i), hn::LoadU(kF32, values + i), squares);
    return 1 / std::sqrt(sum_of(squares) + KimiDeltaRuleOp::kEpsilon);
  }

  void advance(const OpCall& call, int row, int head, const HeadState& state) const override {
    const int dim = state.keys;
    const float* q = call.inputs[0].row<float>(row) + head * dim;
    const float* k = q + op().heads() * dim;
    const float* v = k + op().heads() * dim;
    const float* gates = call.inputs[1].row<float>(row) + head * dim;
    const float key_factor = inverse_length(k, dim);
    const Floats query_factor = hn::Set(kF32, inverse_length(q, dim) / std::sqrt(static_cast<float>(dim)));
    const Floats beta = hn::Set(kF32, key_factor / (1 + std::exp(-call.inputs[2].row<float>(row)[head])));
    std::array<float, KimiDeltaRuleOp::kMaxDim> decays;
    for (int i = 0; i < dim; i += kLanes) {
      const Floats gate = hn::Add(hn::LoadU(kF32, gates + i), hn::LoadU(kF32, &op().biases[head * dim + i]));
      const Floats power = sigmoid(hn::Mul(gate, hn::Set(kF32, op().rates[head])), hn::Set(kF32, op().least));
      hn::StoreU(exp_nonpositive(power), kF32, &decays[i]);
    }
    for_each_strip(dim, [&]<int kVectors>(int first, Floats(&vectors)[kVectors]) HWY_ATTR {
      NYBBLE_UNROLL
      for (int j = 0; j < kVectors; ++j) vectors[j] = hn::LoadU(kF32, v + first + j * kLanes);
      for (int i = 0; i < dim; ++i) {
        const Floats recall = hn::Set(kF32, decays[i] * k[i] * key_factor);
        NYBBLE_UNROLL
        for (int j = 0; j < kVectors; ++j)
          vectors[j] = hn::NegMulAdd(recall, hn::LoadU(kF32, state.from + i * dim + first + j * kLanes), vectors[j]);
      }
      NYBBLE_UNROLL
      for (Floats& change : vectors) change = hn::Mul(change, beta);
      update_strip(state, first, decays.data(), k, q, vectors);
      NYBBLE_UNROLL
      for (int j = 0; j < kVectors; ++j)
        hn::StoreU(hn::Mul(vectors[j], query_factor), kF32,
                   call.output.row<float>(row) + head * dim + first + j * kLanes);
    });
  }
};

std::unique_ptr<OpKernel> make_recurrence(const Context& context, const OpProblem& problem) {
  if (const auto* scan = dynamic_cast<const SelectiveScanOp*>(problem.op.get()))
    return std::make_unique<ScanKernel>(context, problem, scan->shape);
  if (const auto* kimi = dynamic_cast<const KimiDeltaRuleOp*>(problem.op.get()))
    return std::make_unique<KimiKernel>(context, problem, kimi->dim());
  return std::make_unique<ConvKernel>(context, problem);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<OpKernel> load_recurrence(const Context& context, const OpProblem& problem) {
  std::unique_ptr<OpKernel> (*const make)(const Context&, const OpProblem&) =
      NYBBLE_FOR_TARGET(context.simd.target, make_recurrence);
  return make(context, problem);
}

}  // namespace nybble::cpu
#endif
