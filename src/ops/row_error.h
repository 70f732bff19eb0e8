#pragma once

// How far a kernel's result lies from the reference's, for self-tests and tests.

#include <vector>

namespace nybble {

// The largest distance between a row of the two, over the length of the expected row. It is infinite for a NaN.
double worst_row_error(const std::vector<float>& actual, const std::vector<float>& expected, int columns);

}  // namespace nybble
