#pragma once

// Tables from the codes of an element to what a dot product takes.
//
// They are filled when the program starts, on any CPU, so they stay out of the code that is compiled for a target.

#include <array>
#include <cstdint>

#include "formats/element.h"

namespace nybble::cpu {

// Kernels add this to an INT4 code less its zero point, so that it is never negative.
inline constexpr int kInt4Offset = 15;

// A table that is longer than the element has codes repeats them.
template <typename Entry, int kCodes, typename Convert>
std::array<Entry, kCodes> tabulate(Element element, const Convert& convert) {
  std::array<Entry, kCodes> table{};
  for (int code = 0; code < kCodes; ++code)
    table[code] = static_cast<Entry>(convert(decode(element, code) - (element == Element::kInt4 ? kInt4Offset : 0)));
  return table;
}

// For each code, the bits of its bf16 value from bit kShift up. Zero has no sign.
template <Element kElement, typename Entry, int kCodes, int kShift = 0>
alignas(64) inline const std::array<Entry, kCodes> kBf16Table = tabulate<Entry, kCodes>(kElement, [](float value) {
  return encode_bf16(value == 0 ? 0 : value) >> kShift;
});

// Sixteen times the value of each E3M2 code, which is a whole number of at most 448.
alignas(64) inline const std::array<uint16_t, 64> kE3m2Table = tabulate<uint16_t, 64>(Element::kE3M2, [](float value) {
  return static_cast<int>(16 * value);
});

}  // namespace nybble::cpu
