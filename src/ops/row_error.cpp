#include "ops/row_error.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace nybble {

double worst_row_error(const std::vector<float>& actual, const std::vector<float>& expected, int columns) {
  double worst = 0;
  for (size_t first = 0; first < expected.size(); first += columns) {
    double distance = 0;
    double length = 0;
    for (size_t i = first; i < first + columns; ++i) {
      distance += std::pow(static_cast<double>(actual.at(i)) - expected[i], 2);
      length += std::pow(static_cast<double>(expected[i]), 2);
    }
    if (!std::isfinite(distance)) return std::numeric_limits<double>::infinity();
    if (distance > 0) worst = std::max(worst, std::sqrt(distance / length));
  }
  return worst;
}

}  // namespace nybble
