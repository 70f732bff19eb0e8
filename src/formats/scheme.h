#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/element.h"
#include "formats/rounding.h"

namespace nybble {

// weight = (element - zero point) * scale. Wide floats have neither, and only integers have zero points.
struct WeightFormat {
  Element element = Element::kBF16;
  Element scale = Element::kF32;
  int group = 0;             // consecutive inputs of a row that share a scale, the last group maybe fewer; 0 for all
  bool zero_points = false;  // stored, one a scale; otherwise middle_code(element)

  bool operator==(const WeightFormat&) const = default;

  NYBBLE_SHARED bool has_scales() const { return !is_wide_float(element); }
  NYBBLE_SHARED int groups(int inputs) const { return group == 0 ? 1 : ceil_div(inputs, group); }
  NYBBLE_SHARED int group_of(int input) const { return group == 0 ? 0 : input / group; }
  bool is_mx() const { return has_scales() && scale == Element::kE8M0 && group == kMxBlock; }

  // Codes, scales and zero points with no padding.
  uint64_t packed_bytes(int outputs, int inputs) const;
};

constexpr WeightFormat mx_format(Element element) { return {element, Element::kE8M0, kMxBlock}; }

// What a linear layer computes, whoever exported it.
struct Scheme {
  WeightFormat weights;
  std::optional<ActivationRounding> activations;

  bool operator==(const Scheme&) const = default;
};

std::string_view to_string(Element element);
std::string to_string(const WeightFormat& format);
std::string to_string(const ActivationRounding& rounding);
std::string to_string(const Scheme& scheme);

// The rounding that a value of --activations names.
ActivationRounding activation_rounding_named(std::string_view name);

}  // namespace nybble
