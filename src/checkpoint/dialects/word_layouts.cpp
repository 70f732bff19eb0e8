#include "checkpoint/dialects/word_layouts.h"

#include "base/error.h"
#include "checkpoint/dialects/module_reader.h"

namespace nybble {

ModuleWeights read_words(TensorStore& tensors, const Module& module, const Scheme& scheme, WordLayout layout,
                         bool reordered) {
  ModuleReader reader(tensors, module, scheme);
  const WeightFormat& format = scheme.weights;
  if (layout == WordLayout::kAwqGemv) {
    const int padded = round_up(format.groups(module.inputs), format.group == 32 ? 32 : (format.group == 64 ? 16 : 8));
    reader.code_words("qweight", {});
    reader.zero_words("qzeros", {}, padded);
    reader.scales("scales", Major::kOutputs, padded);
    return reader.finish();
  }
  if (layout == WordLayout::kAwqGemm) {
    if (format.element != Element::kInt4) fail("{} has 8 bits, but AWQ has 4", module.name);
    reader.code_words("qweight", {.major = Major::kInputs, .awq_order = true});
    reader.zero_words("qzeros", {.major = Major::kInputs, .awq_order = true});
  } else {
    // The ones were taken off whole words, so a zero point of 0 has borrowed from its neighbour.
    const uint32_t ones = format.element == Element::kInt4 ? 0x11111111 : 0x01010101;
    reader.code_words("qweight", {.runs_down = true});
    reader.zero_words("qzeros", {.major = Major::kInputs, .word_offset = layout == WordLayout::kGptqV1 ? ones : 0});
    if (reader.has("g_idx") || (reordered && format.group != 0)) reader.group_indices("g_idx");
  }
  reader.scales("scales", Major::kInputs);
  return reader.finish();
}

bool has_scattered_groups(const Setting& layer) {
  return layer["desc_act"].value_or(false) &&
         !(layer["static_groups"] | layer["meta"]["static_groups"]).value_or(false);
}

Element read_integer_element(const Setting& bits) {
  const int count = bits.as<int>();
  if (count != 4 && count != 8) bits.reject(fmt::format("is {}; integers of 4 and 8 bits are supported", count));
  return count == 4 ? Element::kInt4 : Element::kInt8;
}

}  // namespace nybble
