#include "backends/cuda/input_stage.h"

#include <algorithm>

#include "backends/cuda/one_row.h"

namespace nybble::cuda {

template <typename T>
const T* InputStage::keep(const std::vector<T>& values) {
  return constants_.emplace_back(copy_to_device(values, context_.queue.stream)).template as<T>();
}

InputStage::InputStage(Context& context, const LinearBank& bank)
    : context_(context),
      inputs_(bank.problem().inputs),
      stride_(round_up(inputs_, kTileInputs)),
      pairs_an_input_(bank.pairs_an_input()) {
  const Scheme& scheme = bank.problem().scheme;
  needed_ = bank.norm || scheme.activations || !scheme.transform.empty() || stride_ != inputs_;
  if (!needed_) return;
  if (bank.norm && !scheme.activations && scheme.transform.empty()) only_norm_ = std::make_shared<RmsNorm>(*bank.norm);
  const std::vector<int> present = bank.present();
  const bool shared = bank.has_one_scheme();
  rows_a_token_ = bank.pairs_a_token() / (shared ? pairs_an_input_ : 1);

  std::vector<InputConstants> first;
  std::vector<InputConstants> last;
  for (const int index : shared ? std::vector{present.front()} : present) {
    // Pairs of other banks' experts get the constants of a neighbour, and are not used.
    add_member(bank.member(index), first, last);
    first.resize(index + 1, first.back());
    last.resize(index + 1, last.back());
  }
  first.resize(bank.members.size(), first.back());
  last.resize(bank.members.size(), last.back());
  first_.constants = first.front();
  first_.normalizes = bank.norm.has_value();
  first_.epsilon = bank.norm ? bank.norm->epsilon : 0;
  if (!shared) {
    first_.of_experts = keep(first);
    first_.rows_an_input = std::exchange(pairs_an_input_, 1);
  }
  if (dense_ == 0) last_ = first_;
  last_.constants = last.front();
  last_.of_experts = shared ? nullptr : keep(last);
  last_.rounds = scheme.activations.has_value();
  last_.rounding = scheme.activations.value_or(ActivationRounding{});

  const size_t rows = size_t{1} * context.options.limits.rows * rows_a_token_;
  context.activations.reserve(sizeof(uint16_t) * rows * stride_);
  const int groups = has_step_scales(last_.rounding) ? ceil_div(inputs_, kByteStepInputs) : 1;
  context.input_scales.reserve(sizeof(float) * round_up(rows, size_t{kMostByteRows}) * groups);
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

bool InputStage::repeats_last_norm(const Matrix& input, int rows) const {
  const NormalizedRows last = std::exchange(context_.normalized, {only_norm_, input.data, rows});
  return only_norm_ && last.norm && last.input == input.data && last.rows == rows && *last.norm == *only_norm_;
}

void InputStage::apply(const Matrix& input, int tokens, Element type, ProductArgs& product) const {
  product.input = input;
  product.pairs_an_input = pairs_an_input_;
  if (!needed_) return;
  const int rows = tokens * rows_a_token_;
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
  const bool bytes = type != Element::kBF16;
  if (bytes && has_step_scales(rounding)) {
    product.group_scales = last.group_scales = context_.input_scales.as<float>();
    product.group_scales_stride = last.group_scales_stride = round_up(rows, kMostByteRows);
  } else if (bytes || (rounding.group == 0 && rounding.rule != ScaleRule::kStatic)) {
    product.token_scales = last.token_scales = context_.input_scales.as<float>();
  }
  product.input = last.output = {context_.activations.as<void>(), type, inputs_,
                                 bytes ? round_up(inputs_, kByteStepInputs) : stride_};
  // Experts follow their router, which has just normalised the same rows.
  if (repeats_last_norm(input, rows) && product.routes.tiles != nullptr) return;
  check(launch_prologue(context_.queue, last, rows));
}

std::optional<PrologueArgs> InputStage::hand_over(const Matrix& input, ProductArgs& product) const {
  // FP8 with a stored scale needs no statistic either. Its own prologue sums a norm's squares in another order.
  PrologueArgs rest = last_;
  const ActivationRounding& rounding = rest.rounding;
  if (rounding.rule == ScaleRule::kStatic && !is_integer(rounding.element) && !context_.queue.batch_invariant)
    rest.rounds = false;
  if (!needed_ || dense_ > 0 || !is_plain(rest) || inputs_ > kMostFusedInputs || inputs_ % kChunk != 0) {
    apply(input, 1, Element::kBF16, product);
    return std::nullopt;
  }
  context_.normalized = {};
  PrologueArgs prologue = last_;
  product.input = prologue.input = input;
  product.pairs_an_input = pairs_an_input_;
  return prologue;
}

}  // namespace nybble::cuda
