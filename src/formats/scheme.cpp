#include "formats/scheme.h"

#include <array>
#include <tuple>

#include "base/error.h"

namespace nybble {
namespace {

std::string mx_name(Element element) {
  const bool ambiguous = bit_width(element) == 6 || element == Element::kE5M2;
  return fmt::format("mxfp{}{}{}", bit_width(element), ambiguous ? "_" : "", ambiguous ? to_string(element) : "");
}

std::string plain_name(Element element) {
  if (is_integer(element)) return std::string(to_string(element));
  return fmt::format("fp{}_{}", bit_width(element), to_string(element));
}

}  // namespace

uint64_t WeightFormat::packed_bytes(int outputs, int inputs) const {
  uint64_t bits = static_cast<uint64_t>(outputs) * inputs * bit_width(element);
  if (has_scales()) {
    bits += static_cast<uint64_t>(bands(outputs)) * groups(inputs) *
            (bit_width(scale) + (zero_points ? bit_width(element) : 0));
  }
  return ceil_div(bits, 8);
}

bool same_kind(const Scheme& one, const Scheme& other) {
  const auto kind = [](const Scheme& scheme) {
    std::optional<ActivationRounding> rounding = scheme.activations;
    if (rounding) {
      rounding->stored_scale = 1;
      rounding->stored_zero = rounding->stored_zero != 0 ? 1 : 0;
    }
    const auto& [prescale, rotation, order] = scheme.transform;
    return std::tuple(scheme.weights, rounding, prescale.size(), order.size(), rotation ? rotation->size() : 0,
                      rotation ? rotation->dense() : 0);
  };
  return kind(one) == kind(other);
}

std::string_view to_string(Element element) {
  constexpr std::array kNames = {"fp32", "fp16", "bf16", "e2m1", "e2m3", "e3m2",
                                 "e4m3", "e5m2", "int4", "int8", "e8m0"};
  return kNames.at(static_cast<size_t>(element));
}

std::string to_string(const WeightFormat& format) {
  if (!format.has_scales()) return std::string(to_string(format.element));
  if (format.is_mx()) return mx_name(format.element);
  if (format == kNvfp4) return "nvfp4";
  std::string extent = format.shared_rows == 1 ? "per row" : "per tensor";
  if (format.group != 0) extent = fmt::format("g{}", format.group);
  if (format.has_blocks()) extent = fmt::format("in {}x{} blocks", format.shared_rows, format.group);
  return fmt::format("{} {}{}", plain_name(format.element), extent, format.zero_points ? " with zero points" : "");
}

std::string to_string(const ActivationRounding& rounding) {
  constexpr std::array kRules = {"even",   "even at 1.75", "floor",  "ceil",      "rceil",
                                 "absmax", "minmax",       "static", "two-level", "two-level"};
  const char* rule = kRules.at(static_cast<size_t>(rounding.rule));
  if (is_power_of_two_rule(rounding.rule) && rounding.group == kMxBlock) {
    return fmt::format("{} ({})", mx_name(rounding.element), rule);
  }
  if (rounding.rule == ScaleRule::kStatic) return plain_name(rounding.element) + " per tensor (static)";
  if (rounding.has_two_levels() && rounding.group == kNvBlock) return "nvfp4";
  return fmt::format("{} {} ({})", plain_name(rounding.element),
                     rounding.group == 0 ? "per token" : fmt::format("g{}", rounding.group), rule);
}

std::string to_string(const Scheme& scheme) {
  std::string text = to_string(scheme.weights);
  if (!scheme.transform.prescale.empty()) text += ", inputs prescaled";
  if (const std::optional<Rotation>& rotation = scheme.transform.rotation) {
    text += fmt::format(", {} rotation of {}", rotation->sylvester() > 1 ? "Hadamard" : "dense", rotation->size());
  }
  if (!scheme.transform.order.empty()) text += ", inputs reordered";
  if (scheme.activations) text += ", activations " + to_string(*scheme.activations);
  return text;
}

ActivationRounding activation_rounding_named(std::string_view name) {
  if (name == "mxfp4") return {Element::kE2M1, ScaleRule::kEven};
  if (name == "mxfp6") return {Element::kE2M3, ScaleRule::kEven};
  if (name == "mxfp8") return {Element::kE4M3, ScaleRule::kEvenOneBit};
  if (name == "fp8") return {Element::kE4M3, ScaleRule::kAbsMax, 0};
  if (name == "int8") return {Element::kInt8, ScaleRule::kAbsMax, 0};
  fail("unknown activation format '{}'; use mxfp4, mxfp6, mxfp8, fp8 or int8", name);
}

}  // namespace nybble
