// A gated delta net from its convolution to its norm. A task takes one value head of one sequence through all its rows,
// with the same operations for each, so neither threads nor chunks change a bit.
//
// A token reads the state from wherever the last one left it, and writes it to its slot or else to the thread's
// scratch, so nothing is copied. A strip of the matrix stays in the first-level cache between a token's two passes over
// it. Memory bounds a decode step, and those passes bound a prompt.

#include "backends/cpu/delta_net.h"

#include <algorithm>

#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/delta_net.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStrip = DeltaLayout::kStrip;
constexpr int kStripVectors = kStrip / kLanes;

void scale_to_length(float* values, int count, float length) {
  Floats squares = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes)
    squares = hn::MulAdd(hn::Load(kF32, values + i), hn::Load(kF32, values + i), squares);
  const Floats factor = hn::Set(kF32, length / std::sqrt(sum_of(squares) + GatedDeltaRuleOp::kEpsilon));
  for (int i = 0; i < count; i += kLanes) hn::Store(hn::Mul(hn::Load(kF32, values + i), factor), kF32, values + i);
}

struct DeltaToken {
  const float* q;
  const float* k;
  int keys;
  float beta;
  float decay;
};

// `values` holds the strip's part of v, and gets that of the output. `from` may be `to`.
void update_strip(const DeltaToken& token, const float* from, float* to, float* values) {
  const Floats decay = hn::Set(kF32, token.decay);
  Floats sums[kStripVectors];
  Floats changes[kStripVectors];
  NYBBLE_UNROLL
  for (Floats& sum : sums) sum = hn::Zero(kF32);
  for (int i = 0; i < token.keys; ++i) {
    const Floats k = hn::Set(kF32, token.k[i]);
    NYBBLE_UNROLL
    for (int j = 0; j < kStripVectors; ++j)
      sums[j] = hn::MulAdd(hn::Load(kF32, from + i * kStrip + j * kLanes), k, sums[j]);
  }
  NYBBLE_UNROLL
  for (int j = 0; j < kStripVectors; ++j) {
    changes[j] = hn::Mul(hn::Set(kF32, token.beta), hn::NegMulAdd(decay, sums[j], hn::Load(kF32, values + j * kLanes)));
    sums[j] = hn::Zero(kF32);
  }
  for (int i = 0; i < token.keys; ++i) {
    const Floats k = hn::Set(kF32, token.k[i]);
    const Floats q = hn::Set(kF32, token.q[i]);
    // The next strip, or the next head's first.
    for (int line = 0; line < kStrip * 4; line += kCacheLine)
      prefetch(from + i * kStrip, token.keys * kStrip * 4 + line);
    NYBBLE_UNROLL
    for (int j = 0; j < kStripVectors; ++j) {
      const int at = i * kStrip + j * kLanes;
      const Floats entry = hn::MulAdd(k, changes[j], hn::Mul(decay, hn::Load(kF32, from + at)));
      hn::Store(entry, kF32, to + at);
      sums[j] = hn::MulAdd(entry, q, sums[j]);
    }
  }
  NYBBLE_UNROLL
  for (int j = 0; j < kStripVectors; ++j) hn::Store(sums[j], kF32, values + j * kLanes);
}

class DeltaNetKernel final : public OpKernel {
 public:
  DeltaNetKernel(const Context& context, const OpProblem& problem)
      : context_(context),
        chain_(problem.op),
        net_(problem),
        heads_(net_.rule.heads),
        layout_(net_),
        taps_(size_t{1} * heads_.value_heads * net_.conv.taps * layout_.channels),
        norm_weight_(net_.norm.norm.weight) {
    norm_weight_.resize(layout_.values);
    std::vector<float> of_tap(net_.conv.channels());
    for (int tap = 0; tap < net_.conv.taps; ++tap) {
      for (size_t i = 0; i < of_tap.size(); ++i) of_tap[i] = net_.conv.weights[i * net_.conv.taps + tap];
      for (int head = 0; head < heads_.value_heads; ++head)
        gather(of_tap.data(), head, &taps_[(head * net_.conv.taps + tap) * layout_.channels]);
    }
    context.workspace.reserve(0, sizeof(float) * (layout_.head_floats + 2 * layout_.channels + layout_.values));
  }

  void allocate_state(int slots) override {
    state_ = HostBuffer(sizeof(float) * slots * layout_.slot_floats, HostBuffer::Pages::kGrowing);
  }

  void apply(const OpCall& call) override {
    const int sequences = static_cast<int>(context_.backend.step().sequences.size());
    context_.work.bytes += static_cast<double>(sizeof(float) * sequences * layout_.slot_floats);
    context_.work.products += 3.0 * call.rows * heads_.key_dim * heads_.value_columns();
    context_.backend.pool().run(sequences * heads_.value_heads, [&](int task, int worker) HWY_ATTR {
      run_head(call, task / heads_.value_heads, task % heads_.value_heads, context_.workspace.of_worker(worker));
    });
  }

 private:
  // A head's channels of a row of all, leaving the padding as it is.
  void gather(const float* all, int head, float* own) const {
    const int key_column = heads_.key_head_of(head) * heads_.key_dim;
    std::copy_n(all + key_column, heads_.key_dim, own);
    std::copy_n(all + heads_.key_columns() + key_column, heads_.key_dim, own + layout_.keys);
    std::copy_n(all + 2 * heads_.key_columns() + head * heads_.value_dim, heads_.value_dim, own + 2 * layout_.keys);
  }

  // Also moves the window on by the new inputs. `from` may be `to`.
  void convolve(int head, const float* inputs, const float* from, float* to, float* mixed) const {
    const int past = net_.conv.taps - 1;
    const int channels = layout_.channels;
    const float* weights = &taps_[head * net_.conv.taps * channels];
    for (int i = 0; i < channels; i += kLanes) {
      Floats input = hn::Load(kF32, inputs + i);
      Floats sum = hn::Mul(input, hn::LoadU(kF32, weights + past * channels + i));
      for (int at = (past - 1) * channels + i; at >= 0; at -= channels) {
        const Floats earlier = hn::Load(kF32, from + at);
        hn::Store(input, kF32, to + at);
        sum = hn::MulAdd(earlier, hn::LoadU(kF32, weights + at), sum);
        input = earlier;
      }
      hn::Store(silu(sum), kF32, mixed + i);
    }
  }

  void run_head(const OpCall& call, int sequence, int head, float* scratch) const {
    const Step& step = context_.backend.step();
    const SequenceSpan& span = step.sequences[sequence];
    const auto state_in = [&](int32_t slot) {
      return slot < 0 ? scratch : state_.as<float>() + slot * layout_.slot_floats + head * layout_.head_floats;
    };
    float* const inputs = scratch + layout_.head_floats;
    float* const gate = inputs + layout_.channels;
    float* const mixed = gate + layout_.values;
    float* const values = mixed + 2 * layout_.keys;
    std::fill(step.loaded_slots[sequence] < 0 ? scratch : inputs, mixed, 0.0F);

    const float* from = state_in(step.loaded_slots[sequence]);
    for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
      float* const to = state_in(step.stored_slots[row]);
      gather(call.inputs[0].row<float>(row), head, inputs);
      convolve(head, inputs, from + layout_.matrix_floats, to + layout_.matrix_floats, mixed);
      scale_to_length(mixed, layout_.keys, 1 / std::sqrt(static_cast<float>(heads_.key_dim)));
      scale_to_length(mixed + layout_.keys, layout_.keys, 1);

      const float* gates = call.inputs[1].row<float>(row);
      const DeltaToken token = {mixed, mixed + layout_.keys, heads_.key_dim, 1 / (1 + std::exp(-gates[head])),
                                static_cast<float>(net_.rule.decay(head, gates[heads_.value_heads + head]))};
      for (int first = 0; first < layout_.values; first += kStrip)
        update_strip(token, from + first * heads_.key_dim, to + first * heads_.key_dim, values + first);
      from = to;

      normalize(values, heads_.value_dim, norm_weight_.data(), net_.norm.norm.epsilon);
      if (net_.is_gated) {
        std::copy_n(call.inputs[2].row<float>(row) + head * heads_.value_dim, heads_.value_dim, gate);
        for (int i = 0; i < layout_.values; i += kLanes)
          hn::Store(hn::Mul(hn::Load(kF32, values + i), silu(hn::Load(kF32, gate + i))), kF32, values + i);
      }
      std::copy_n(values, heads_.value_dim, call.output.row<float>(row) + head * heads_.value_dim);
    }
  }

  Context context_;
  std::shared_ptr<const PortableOp> chain_;  // which owns what net_ names
  DeltaNet net_;
  DeltaHeads heads_;
  DeltaLayout layout_;
  std::vector<float> taps_;  // [value head, tap, channel]
  std::vector<float> norm_weight_;
  HostBuffer state_;
};

std::unique_ptr<OpKernel> make_delta_net(const Context& context, const OpProblem& problem) {
  return std::make_unique<DeltaNetKernel>(context, problem);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<OpKernel> load_delta_net(const Context& context, const OpProblem& problem) {
  std::unique_ptr<OpKernel> (*const make)(const Context&, const OpProblem&) =
      NYBBLE_FOR_TARGET(context.simd.target, make_delta_net);
  return make(context, problem);
}

}  // namespace nybble::cpu
#endif
