#pragma once

// The scales of an FP8 KV cache and the rounding into it. Checkpoints supply the scales, and the host's and CUDA's
// kernels share encode_kv().

#include "formats/element.h"

namespace nybble {

// An FP8 cache holds each key or value divided by its layer's scale.
struct KvScales {
  float key = 1;
  float value = 1;

  bool operator==(const KvScales&) const = default;
};

// Saturates, and keeps NaN.
NYBBLE_SHARED uint8_t encode_kv(float value, float scale) {
  return static_cast<uint8_t>(minifloat(Element::kE4M3).encode(value / scale));
}

}  // namespace nybble
