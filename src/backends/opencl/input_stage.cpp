#include "backends/opencl/input_stage.h"

#include <algorithm>

namespace nybble::opencl {
namespace {

Rule rule_of(ScaleRule rule) {
  switch (rule) {
    case ScaleRule::kAbsMax:
      return kLargest;
    case ScaleRule::kMinMax:
      return kRange;
    case ScaleRule::kStatic:
      return kStored;
    case ScaleRule::kTwoLevel:
      return kTwoLevels;
    case ScaleRule::kTwoLevelInverse:
      return kTwoLevelsInverse;
    default:
      return kPowerOfTwo;
  }
}

Rounding rounding_args(const ActivationRounding& rounding, int padded_inputs) {
  const Minifloat element = minifloat(rounding.element);
  const auto middle = static_cast<float>(is_integer(rounding.element) ? middle_code(rounding.element) : 0);
  return {.rule = rule_of(rounding.rule),
          .group = rounding.group == 0 ? padded_inputs : rounding.group,
          .carry = exponent_carry(element, rounding.rule),
          .mantissa_bits = element.mantissa_bits,
          .bias = element.bias,
          .max_exponent = element.max_exponent,
          .top = middle > 0 ? middle - 0.5F : element.max,
          .middle_code = middle,
          .least_scale = rounding.least_scale,
          .by_reciprocal = rounding.by_reciprocal};
}

// In the order of arguments.h. Floats hold every index of an input exactly.
void add_constants(const LinearLayer& layer, std::vector<float>& constants) {
  const auto add = [&](const auto& values) { constants.insert(constants.end(), values.begin(), values.end()); };
  const auto& [weights, activations, transform] = layer.problem.scheme;
  const ActivationRounding rounding = activations.value_or(ActivationRounding{});
  add(std::array{rounding.stored_scale, static_cast<float>(rounding.stored_zero)});
  std::vector<float> gains = layer.input_gains();
  gains.resize(layer.problem.inputs, 1);
  add(gains);
  add(transform.rotation ? transform.rotation->matrix() : std::vector<float>{1});
  add(transform.order);
}

}  // namespace

InputStage::InputStage(Context& context, const GroupedLinear& grouped, bool keeps_codes)
    : context_(context), keeps_codes_(keeps_codes), plan_(grouped, round_up(grouped.problem().inputs, int{kChunk})) {
  const Scheme& scheme = grouped.problem().scheme;
  const auto& [prescale, rotation, order] = scheme.transform;
  const int inputs = grouped.problem().inputs;
  const int padded = round_up(inputs, int{kChunk});
  if (!plan_.is_needed) return;
  args_ = {.inputs = inputs,
           .padded = padded,
           .rows_an_input = plan_.rows_an_input,
           .normalizes = grouped.norm.has_value(),
           .epsilon = grouped.norm ? grouped.norm->epsilon : 0,
           .sylvester = rotation ? rotation->sylvester() : 1,
           .dense = rotation ? rotation->dense() : 1,
           .reorders = !order.empty(),
           .rounding = rounding_args(scheme.activations.value_or(ActivationRounding{}), padded)};

  std::vector<float> constants;
  for (const int member : plan_.members) add_constants(grouped.member(member), constants);
  if (plan_.is_for_each_pair) args_.constants_an_expert = static_cast<int>(constants.size() / plan_.members.size());

  Queue& queue = context.queue;
  const bool transforms = rotation || args_.reorders;
  const size_t rows = size_t{1} * context.options.limits.rows * plan_.rows_a_token;
  constants_ = queue.constants(constants);
  if (grouped.norm && !transforms && !scheme.activations && !plan_.is_for_each_pair && padded == inputs)
    gains_ = queue.constants(std::vector(&constants[kGainsAt], &constants[kGainsAt + inputs]));
  queue.reserve(context.prepared, sizeof(float) * rows * padded);
  if (transforms) queue.reserve(context.spare, sizeof(float) * rows * padded);
  if (scheme.activations)
    queue.reserve(context.input_scales, 2 * sizeof(float) * rows * ceil_div(inputs, rounding_group()));
  if (keeps_codes) queue.reserve(context.input_codes, rows * padded);
  prepare_.emplace(queue, "prepare", kWideGroup,
                   fmt::format("-DTRANSFORMS={:d} -DROUNDS={:d}", transforms, scheme.activations.has_value()));
}

Rows InputStage::apply(const Matrix& input, int tokens) {
  if (!prepare_) return context_.queue.rows_of(input);
  const Buffer none;
  (*prepare_)({tokens * plan_.rows_a_token}, args_, input, constants_, context_.routes.choices, context_.prepared,
              context_.spare, context_.input_scales, keeps_codes_ ? context_.input_codes : none);
  return {context_.prepared.memory.get(), {0, args_.padded}};
}

}  // namespace nybble::opencl
