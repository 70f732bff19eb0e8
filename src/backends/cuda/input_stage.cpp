#include "backends/cuda/input_stage.h"

#include <algorithm>

#include "backends/cuda/gemv.h"
#include "backends/cuda/routing_launches.h"

namespace nybble::cuda {

template <typename T>
const T* InputStage::keep(const std::vector<T>& values) {
  return constants_.emplace_back(copy_to_device(values, context_.queue.stream)).template as<T>();
}

InputStage::InputStage(Context& context, const GroupedLinear& grouped)
    : context_(context),
      inputs_(grouped.problem().inputs),
      stride_(round_up(inputs_, kTileInputs)),
      plan_(grouped, stride_),
      is_of_chosen_experts_(grouped.routing && grouped.routing->scoring != Scoring::kEveryExpert) {
  const Scheme& scheme = grouped.problem().scheme;
  if (!plan_.is_needed) return;
  std::vector<InputConstants> first;
  std::vector<InputConstants> last;
  for (const int member : plan_.members) add_member(grouped.member(member), first, last);
  first_.constants = first.front();
  first_.normalizes = grouped.norm.has_value();
  first_.epsilon = grouped.norm ? grouped.norm->epsilon : 0;
  first_.of_experts = plan_.is_for_each_pair ? keep(first) : nullptr;
  first_.rows_an_input = plan_.rows_an_input;
  if (dense_ == 0) last_ = first_;
  last_.constants = last.front();
  last_.of_experts = plan_.is_for_each_pair ? keep(last) : nullptr;
  last_.rounds = scheme.activations.has_value();
  last_.rounding = scheme.activations.value_or(ActivationRounding{});

  const size_t rows = size_t{1} * context.options.limits.rows * plan_.rows_a_token;
  context.activations.reserve(sizeof(uint16_t) * rows * stride_);
  const int groups = last_.rounds && last_.rounding.group > 0 ? 2 * ceil_div(inputs_, kByteStepInputs) : 1;
  context.input_scales.reserve(sizeof(float) * round_up(rows, size_t{kMaxByteRows}) * groups);
  if (dense_ > 0) context.rotated.reserve(2 * sizeof(float) * rows * stride_);
}

void InputStage::add_member(const LinearLayer& layer, std::vector<InputConstants>& first,
                            std::vector<InputConstants>& last) {
  const Scheme& scheme = layer.problem.scheme;
  const std::vector<int32_t>& order = scheme.transform.order;
  InputConstants own;
  std::vector<float> gains = layer.input_gains();
  if (scheme.transform.rotation) {
    const Rotation rotation = scheme.transform.rotation->with_sylvester_up_to(kWidestSylvester);
    first_.sylvester = rotation.sylvester();
    if (rotation.dense() == 1 && order.empty()) {
      own.rotation_factor = rotation.matrix().front();
    } else {
      dense_ = rotation.dense();
      own.matrix = keep(rotation.matrix());
    }
  } else if (!order.empty() && !gains.empty()) {
    // The one kernel gathers first.
    std::ranges::transform(order, gains.begin(), [unordered = gains](int32_t input) { return unordered[input]; });
  }
  own.gains = keep(gains);
  first.push_back(own);
  if (dense_ > 0) own = {};
  own.order = keep(order);
  if (scheme.activations) {
    own.stored_scale = scheme.activations->stored_scale;
    own.stored_zero = scheme.activations->stored_zero;
  }
  last.push_back(own);
}

void InputStage::apply(const Matrix& input, int tokens, InputForm form, GemmArgs& gemm,
                       const Neighbours& neighbours) const {
  gemm.input = input;
  gemm.pairs_an_input = plan_.pairs_a_row;
  if (!plan_.is_needed) return;
  const int rows = tokens * plan_.rows_a_token;
  PrologueArgs last = last_;
  last.input = input;
  last.choices = context_.routes.choices;
  if (dense_ > 0) {
    PrologueArgs first = first_;
    first.input = input;
    first.choices = last.choices;
    first.output = last.input = {context_.rotated.as<void>(), Element::kF32, inputs_, stride_};
    last.input.data = first.output.row<float>(rows);
    check(launch_prologue(context_.queue, first, rows));
    check(launch_mix(context_.queue, first, last.input, dense_, rows));
  }
  const ActivationRounding& rounding = last.rounding;
  const bool bytes = form.type != Element::kBF16;
  if (form.keeps_blocks || (bytes && has_step_scales(rounding))) {
    gemm.group_scales = last.group_scales = context_.input_scales.as<float>();
    gemm.group_scales_stride = last.group_scales_stride = round_up(rows, kMaxByteRows);
  } else if (bytes || (rounding.group == 0 && rounding.rule != ScaleRule::kStatic)) {
    gemm.token_scales = last.token_scales = context_.input_scales.as<float>();
  }
  gemm.input = last.output = {context_.activations.as<void>(), form.type, inputs_,
                              bytes ? round_up(inputs_, kByteStepInputs) : stride_};
  if (form.type == Element::kE2M1) gemm.input.stride /= 2;
  // The GEMM before may have been a GEMV or a fused router, which keep their normed input to themselves.
  const bool may_be_fused = neighbours.follows_router && !context_.queue.batch_invariant;
  if (neighbours.repeats_norm && tokens > (may_be_fused ? kMaxFusedRouterTokens : 1)) return;
  last.is_beside_last = neighbours.is_beside_router && is_of_chosen_experts_ && tokens > 1 && dense_ == 0;
  check(launch_prologue(context_.queue, last, rows));
}

std::optional<PrologueArgs> InputStage::hand_over(const Matrix& input, GemmArgs& gemm) const {
  if (!plan_.is_needed || dense_ > 0 || !is_plain(last_) || inputs_ > kMaxFusedInputs || inputs_ % kChunk != 0) {
    apply(input, 1, {}, gemm, {});
    return std::nullopt;
  }
  PrologueArgs prologue = last_;
  gemm.input = prologue.input = input;
  gemm.pairs_an_input = plan_.pairs_a_row;
  return prologue;
}

}  // namespace nybble::cuda
