#include "tools/calibration/static_scales.h"

#include <numeric>

#include "backends/reference/emulation.h"
#include "base/error.h"
#include "ops/device_ops.h"

namespace nybble {

float stored_scale_for(const ActivationRounding& rounding, float largest) {
  // Other text may go higher. Room for that costs E4M3 only its smallest values, but would cost integers a bit.
  constexpr float kRoom = 2;
  const float top =
      is_integer(rounding.element) ? middle_code(rounding.element) - 1 : minifloat(Element::kE4M3).max / kRoom;
  const float step = largest / top;
  if (!(step > 1e-30F)) return 1;
  // Other engines keep a plain scale in the model's type.
  return rounding.has_two_levels() ? minifloat(rounding.element).max / step : round_to_bf16(step);
}

void require_plain_kv(const Program& program) {
  bool has_cache = false;
  for (const Node& node : program.nodes) {
    const auto* attention = node.as<AttentionOp>();
    if (attention == nullptr) continue;
    has_cache = true;
    if (attention->layer.problem.latent || !attention->shares_with.empty()) {
      fail("--kv-scales cannot take {}, whose cache is {}", node.module,
           attention->layer.problem.latent ? "latent" : "another layer's");
    }
  }
  if (!has_cache) fail("--kv-scales needs attention with a cache of keys and values, and this model has none");
}

KvScales measure_kv(const Step& step, const std::string& module, const AttentionLayer& layer, const Matrix& qkv) {
  const AttentionProblem& shape = layer.problem;
  float keys = 0;
  float values = 0;
  std::vector<float> key;
  for (const SequenceSpan& span : step.sequences) {
    for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
      for (int head = shape.heads; head < shape.heads + shape.kv_heads; ++head) {
        const float* own = qkv.row<float>(row) + head * shape.head_dim;
        key.assign(own, own + shape.head_dim);
        if (layer.key_norm) reference::normalize(*layer.key_norm, key);
        reference::rotate(layer.rope, step.rope_position(span, row), key);
        keys = std::accumulate(key.begin(), key.end(), keys, larger_magnitude);
        const float* value = own + shape.kv_heads * shape.head_dim;
        values = std::accumulate(value, value + shape.head_dim, values, larger_magnitude);
      }
    }
  }
  if (!std::isfinite(keys + values))
    fail("the keys or values of {} are not finite; the weights before them may be damaged", module);
  constexpr ActivationRounding kCache = {Element::kE4M3, ScaleRule::kStatic, 0};
  return {stored_scale_for(kCache, keys), stored_scale_for(kCache, values)};
}

}  // namespace nybble
