#include "checkpoint/stored_kv_scales.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "checkpoint/stored_weights.h"

namespace nybble {
namespace {

// Inside the attention module, with {0} for k or v. In all of them a cached value is its code times the scale.
constexpr std::array kScaleNames = {"{0}_scale",              // compressed-tensors, and Quark's fp8 export
                                    "{0}_proj.{0}_scale",     // ModelOpt
                                    "{0}_proj.output_scale",  // Quark
                                    "attn.{0}_scale",         // vLLM's own name
                                    "kv_scale",               // older exports, with one for both
                                    "attn.kv_scale"};
constexpr std::array kZeroPointNames = {"{0}_zero_point", "{0}_proj.{0}_zero_point", "{0}_proj.output_zero_point",
                                        "attn.{0}_zero_point"};

float take_scale(TensorStore& tensors, const std::string& attention, char part) {
  const auto find = [&](const char* name) {
    return tensors.find(attention + "." + fmt::format(fmt::runtime(name), part));
  };
  for (const char* name : kZeroPointNames) {
    const Tensor* zeros = find(name);
    if (zeros == nullptr) continue;
    const Tensor taken = tensors.take(zeros->name, {"I8", "U8", "I32", "F8_E4M3", "BF16", "F16", "F32"}, zeros->shape);
    if (std::ranges::any_of(read_numbers(taken), [](float zero) { return zero != 0; }))
      fail("tensor {} is not zero, but --kv-cache-dtype fp8 has no zero points; leave the flag out", zeros->name);
  }
  for (const char* name : kScaleNames) {
    const Tensor* tensor = find(name);
    if (tensor == nullptr) continue;
    const std::vector<float> scales = read_numbers(tensors.take(tensor->name, kWideFloats, tensor->shape));
    if (scales.size() != 1) {
      fail("tensor {} holds {} scales, but --kv-cache-dtype fp8 takes one for a layer; leave the flag out",
           tensor->name, scales.size());
    }
    if (!std::isnormal(scales[0]) || scales[0] < 0) fail("tensor {} is {}, which is no scale", tensor->name, scales[0]);
    return scales[0];
  }
  return 1;
}

}  // namespace

bool is_kv_scale(const std::string& name) {
  constexpr std::array kEndings = {
      ".k_scale",           ".v_scale",      ".kv_scale",     ".q_scale",      "_proj.output_scale",
      ".prob_output_scale", ".k_zero_point", ".v_zero_point", ".q_zero_point", "_proj.output_zero_point"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

KvScales take_kv_scales(TensorStore& tensors, const std::string& attention, bool latent) {
  const float key = take_scale(tensors, attention, 'k');
  return {key, latent ? key : take_scale(tensors, attention, 'v')};
}

}  // namespace nybble
