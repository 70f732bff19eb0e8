#include "ops/add_positions/add_positions.h"

#include <fmt/core.h>

#include <cmath>

namespace nybble {
namespace {

// Keys' cubic with a = -0.75, or a triangle.
double weight_of_tap(bool is_bicubic, double distance) {
  const double x = std::abs(distance);
  if (!is_bicubic) return std::max(0.0, 1 - x);
  return x <= 1 ? (1.25 * x - 2.25) * x * x + 1 : -0.75 * (((x - 5) * x + 8) * x - 4);
}

}  // namespace

std::string AddPositionsOp::describe() const {
  return fmt::format("a table of {} x {}, {}", height, width, is_bicubic ? "bicubic" : "bilinear");
}

void AddPositionsOp::reference(const OpCall& call, const OpHost& host) const {
  const size_t size = call.output.columns;
  host.pool.run(call.rows, [&](int row, int) {
    const float* place = call.inputs[0].row<float>(row);
    float* sum = call.output.row<float>(row);
    for (int tap = 0; tap < 16; ++tap) {
      const int y = static_cast<int>(std::floor(place[0])) + tap / 4 - 1;
      const int x = static_cast<int>(std::floor(place[1])) + tap % 4 - 1;
      const double weight = weight_of_tap(is_bicubic, y - place[0]) * weight_of_tap(is_bicubic, x - place[1]);
      const float* point = &table[size * (std::clamp(y, 0, height - 1) * width + std::clamp(x, 0, width - 1))];
      for (size_t i = 0; i < size && weight != 0; ++i) sum[i] = static_cast<float>(sum[i] + weight * point[i]);
    }
  });
}

PortableLaunch AddPositionsOp::launch(const OpCall& call, int /*sequences*/) const {
  return {block_for_each_run(call), {height, width, is_bicubic ? 1 : 0}};
}

std::vector<OpProblem> add_positions_examples() {
  const auto example = [](int height, int width, int size, bool is_bicubic) -> OpProblem {
    std::vector<float> table(size_t{1} * height * width * size);
    for (size_t i = 0; i < table.size(); ++i) table[i] = std::sin(static_cast<float>(i));
    return {
        std::make_shared<AddPositionsOp>(std::move(table), height, width, is_bicubic), {{2, true, 6}}, {size, true}};
  };
  return {example(3, 5, 301, false), example(5, 4, 17, true)};
}

}  // namespace nybble
