#pragma once

// Reads integer weights that are packed into 32-bit words as qweight, qzeros and scales, in GPTQ's or AWQ's order. The
// dialects of several producers share these.

#include "checkpoint/dialects/dialect.h"

namespace nybble {

enum class WordLayout {
  kAwqGemm,  // transposed, eight outputs to a word
  kAwqGemv,  // along the inputs, with the groups padded
  kGptqV1,   // transposed, inputs in a word; zero points are stored less one
  kGptqV2,
};

// Zero points are stored either way. If the scheme has none, they must be neutral.
// With `reordered`, GPTQ's g_idx must be stored.
ModuleWeights read_words(TensorStore& tensors, const Module& module, const Scheme& scheme, WordLayout layout,
                         bool reordered = false);

// Whether the settings of a layer say that its groups are scattered over the inputs.
bool has_scattered_groups(const Setting& layer);

// The integers of so many bits, 4 or 8.
Element read_integer_element(const Setting& bits);

}  // namespace nybble
