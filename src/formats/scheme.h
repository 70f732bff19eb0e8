#pragma once

// Scheme, which describes a quantized linear layer: its weight format, its input transform and its activation rounding.
// Dialects produce it and kernels are selected by it, so neither knows the other.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/element.h"
#include "formats/rotation.h"
#include "formats/rounding.h"

namespace nybble {

// weight = (element - zero point) * scale. Wide floats have neither, and only integers have zero points.
struct WeightFormat {
  Element element = Element::kBF16;
  Element scale = Element::kF32;
  int group = 0;             // consecutive inputs of a row that share a scale, the last group maybe fewer; 0 for all
  bool zero_points = false;  // stored, one a scale; otherwise middle_code(element)
  int shared_rows = 1;       // consecutive rows that share their scales, the last such band maybe fewer; 0 for all

  bool operator==(const WeightFormat&) const = default;

  NYBBLE_SHARED bool has_scales() const { return !is_wide_float(element); }
  NYBBLE_SHARED int groups(int inputs) const { return group == 0 ? 1 : ceil_div(inputs, group); }
  NYBBLE_SHARED int group_of(int input) const { return group == 0 ? 0 : input / group; }
  NYBBLE_SHARED int bands(int outputs) const { return shared_rows == 0 ? 1 : ceil_div(outputs, shared_rows); }
  NYBBLE_SHARED int band_of(int output) const { return shared_rows == 0 ? 0 : output / shared_rows; }
  bool has_blocks() const { return group != 0 && shared_rows != 1; }
  // Scales of so narrow a range come with WeightSource::outer_scale().
  bool has_outer_scale() const { return has_scales() && scale == Element::kE4M3; }
  bool is_mx() const { return has_scales() && scale == Element::kE8M0 && group == kMxBlock; }

  // Codes, scales and zero points with no padding.
  uint64_t packed_bytes(int outputs, int inputs) const;
};

constexpr WeightFormat mx_format(Element element) { return {element, Element::kE8M0, kMxBlock}; }

inline constexpr WeightFormat kNvfp4 = {Element::kE2M1, Element::kE4M3, kNvBlock};

// What is done to a layer's input before it is rounded, in this order. Any step may be absent.
struct InputTransform {
  std::vector<float> prescale;  // multiplies each input
  std::optional<Rotation> rotation;
  std::vector<int32_t> order;  // column j of the weights meets input order[j]

  bool operator==(const InputTransform&) const = default;
  bool empty() const { return prescale.empty() && !rotation && order.empty(); }
  uint64_t bytes() const { return 4 * (prescale.size() + order.size() + (rotation ? rotation->matrix().size() : 0)); }
};

// What a linear layer computes, whoever exported it.
struct Scheme {
  WeightFormat weights;
  std::optional<ActivationRounding> activations;
  InputTransform transform;

  bool operator==(const Scheme&) const = default;
};

// Whether they differ at most in the values of stored scales, matrices and orders.
bool same_kind(const Scheme& one, const Scheme& other);

std::string_view to_string(Element element);
std::string to_string(const WeightFormat& format);
std::string to_string(const ActivationRounding& rounding);
std::string to_string(const Scheme& scheme);

// The rounding that a value of --activations names.
ActivationRounding activation_rounding_named(std::string_view name);

}  // namespace nybble
