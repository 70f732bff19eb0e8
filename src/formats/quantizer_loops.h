#pragma once

// The quantizer's inner loops over the weights of a group, vectorised, for quantizer.cpp.

#include <span>

#include "formats/scheme.h"

namespace nybble {

// Of a few candidates, the scale that leaves a group the least squared error. Its `block` is exact in format.scale,
// and its zero point is an unsigned code. Values that are not finite get NaN.
GroupScale choose_scale(const WeightFormat& format, float outer_scale, std::span<const float> values);

void encode_group(Element element, const GroupScale& scale, std::span<const float> values, uint8_t* codes);

// Applies Rotation::hadamard(size) to whole blocks.
void rotate_weights(int size, std::span<float> values);

}  // namespace nybble
