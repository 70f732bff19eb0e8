#include "backends/cuda/input_stage.h"

#include <algorithm>

namespace nybble::cuda {

InputStage::InputStage(Context& context, const LinearLayer& layer)
    : context_(context), inputs_(layer.problem.inputs), stride_(round_up(inputs_, kTileInputs)) {
  const Scheme& scheme = layer.problem.scheme;
  const std::vector<int32_t>& order = scheme.transform.order;
  needed_ = layer.norm || scheme.activations || !scheme.transform.empty() || stride_ != inputs_;
  if (!needed_) return;
  const size_t rows = context.options.limits.rows;
  context.activations.reserve(sizeof(uint16_t) * rows * stride_);
  context.token_scales.reserve(sizeof(float) * rows);

  first_.normalizes = layer.norm.has_value();
  first_.epsilon = layer.norm ? layer.norm->epsilon : 0;
  std::vector<float> gains = layer.input_gains();
  if (scheme.transform.rotation) {
    const Rotation rotation = scheme.transform.rotation->with_sylvester_up_to(kWidestSylvester);
    first_.sylvester = rotation.sylvester();
    if (rotation.dense() == 1 && order.empty()) {
      first_.rotation_factor = rotation.matrix().front();
    } else {
      dense_ = rotation.dense();
      matrix_ = copy_to_device(rotation.matrix(), context.queue.stream);
      context.rotated.reserve(2 * sizeof(float) * rows * stride_);
    }
  } else if (!order.empty() && !gains.empty()) {
    // The one kernel gathers first.
    std::ranges::transform(order, gains.begin(), [unordered = gains](int32_t input) { return unordered[input]; });
  }
  gains_ = copy_to_device(gains, context.queue.stream);
  order_ = copy_to_device(order, context.queue.stream);
  first_.gains = gains_.as<float>();

  if (dense_ == 0) last_ = first_;
  last_.order = order_.as<int32_t>();
  last_.rounds = scheme.activations.has_value();
  last_.rounding = scheme.activations.value_or(ActivationRounding{});
}

void InputStage::apply(const Matrix& input, ProductArgs& product) const {
  product.input = input;
  if (!needed_) return;
  PrologueArgs last = last_;
  last.input = input;
  if (dense_ > 0) {
    PrologueArgs first = first_;
    first.input = input;
    first.output = last.input = {context_.rotated.as<void>(), Element::kF32, inputs_, stride_};
    last.input.data = first.output.row<float>(product.rows);
    check(launch_prologue(context_.queue, first, product.rows));
    check(launch_mix(context_.queue, {first.output, last.input, matrix_.as<float>(), dense_, first.sylvester},
                     product.rows));
  }
  const ActivationRounding& rounding = last.rounding;
  if (rounding.group == 0 && rounding.rule != ScaleRule::kStatic) last.token_scales = context_.token_scales.as<float>();
  product.token_scales = last.token_scales;
  product.input_scale = rounding.outer_scale();
  product.input = last.output = {context_.activations.as<void>(), Element::kBF16, inputs_, stride_};
  check(launch_prologue(context_.queue, last, product.rows));
}

}  // namespace nybble::cuda
