#include "tools/calibration/fit.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/emulation.h"
#include "base/error.h"
#include "formats/packed_matrix.h"
#include "formats/quantizer_loops.h"
#include "formats/scale_search.h"
#include "tools/calibration/error_feedback.h"
#include "tools/calibration/static_scales.h"

namespace nybble {
namespace {

constexpr int kPanelRows = ErrorFeedback::kRows;

// Packed, since all of them wait in memory for the export.
class FittedWeights : public WeightSource {
 public:
  FittedWeights(const WeightFormat& format, int rows, int columns, float outer_scale)
      : WeightSource(format, rows, columns),
        codes_(size_t{1} * rows * field_bytes(columns, format.element)),
        scales_(ceil_div(size_t{1} * rows * format.groups(columns), is_wide_float(format.scale) ? 1 : sizeof(float))),
        zeros_(format.zero_points ? scales_.size() : 0),
        outer_scale_(outer_scale),
        packed_{format, rows, columns, codes_.data(), scales_.data(), zeros_.data(), &outer_scale_} {}

  void store(int first_row, const WeightPanel& panel) { packed_.store(first_row, panel); }
  void read(Range rows, Range columns, WeightPanel& panel) const override {
    PackedMatrixRows(packed_, {0, packed_.rows}).read(rows, columns, panel);
  }
  float outer_scale() const override { return outer_scale_; }

 private:
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
  std::vector<uint8_t> zeros_;
  float outer_scale_;
  PackedMatrix packed_;
};

float largest_of(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0F, larger_magnitude);
}

int rotation_of(const Scheme& scheme) { return scheme.transform.rotation ? scheme.transform.rotation->size() : 0; }

std::vector<float> read_floats(const FitMatrix& matrix, Range rows) {
  WeightPanel panel;
  matrix.floats->read_rows(rows, panel);
  if (!std::isfinite(largest_of(panel.values))) fail("tensor {}.weight is not finite", matrix.module);
  return std::move(panel.values);
}

void scale_and_rotate(std::span<float> rows, std::span<const float> scales, const Scheme& scheme) {
  for (size_t first = 0; first < rows.size(); first += scales.size()) {
    for (size_t i = 0; i < scales.size(); ++i) rows[first + i] *= scales[i];
  }
  if (rotation_of(scheme) != 0) rotate_weights(rotation_of(scheme), rows);
}

// Rows from all over the matrices, on which scales are tried.
std::vector<float> sample_rows(const std::vector<FitMatrix>& matrices) {
  int total = 0;
  for (const FitMatrix& matrix : matrices) total += matrix.floats->rows();
  const int step = ceil_div(total, 2 * kPanelRows);
  std::vector<float> sample;
  int row = 0;
  for (const FitMatrix& matrix : matrices) {
    for (; row < matrix.floats->rows(); row += step) {
      const std::vector<float> values = read_floats(matrix, {row, row + 1});
      sample.insert(sample.end(), values.begin(), values.end());
    }
    row -= matrix.floats->rows();
  }
  return sample;
}

std::vector<double> column_squares(std::span<const float> rows, size_t size) {
  std::vector<double> sums(size);
  for (size_t first = 0; first < rows.size(); first += size) {
    for (size_t i = 0; i < size; ++i) sums[i] += double{rows[first + i]} * rows[first + i];
  }
  return sums;
}

// A weight's error counts by the size of its input, and a group's step follows its largest weight. So columns with
// large inputs and small weights are made larger. At a strength of 0.5, weights and inputs are equally uneven.
std::vector<float> scales_of_strength(const FitProblem& problem, std::span<const float> sample, double strength) {
  constexpr double kMostOctaves = 4;
  const int size = problem.moments.size;
  std::vector<double> octaves = column_squares(sample, size);
  const double least = 1e-3 * std::reduce(octaves.begin(), octaves.end()) / size + 1e-30;
  for (int i = 0; i < size; ++i) octaves[i] = strength / 2 * std::log2(problem.moments.at(i, i) / (octaves[i] + least));
  const double mean = std::reduce(octaves.begin(), octaves.end()) / size;
  std::vector<float> scales(size);
  for (int i = 0; i < size; ++i) scales[i] = std::exp2(std::clamp(octaves[i] - mean, -kMostOctaves, kMostOctaves));
  if (strength != 0) problem.snap_scales(scales);
  return scales;
}

void transform_input(const FitProblem& problem, const float* values, std::span<const float> scales,
                     std::span<float> result) {
  for (size_t i = 0; i < result.size(); ++i) result[i] = values[i] / scales[i];
  if (rotation_of(problem.scheme) != 0) rotate_weights(rotation_of(problem.scheme), result);
}

float largest_input(const FitProblem& problem, std::span<const float> scales) {
  if (!problem.scheme.activations || !problem.scheme.activations->has_stored_scale()) return 0;
  std::vector<float> input(scales.size());
  float largest = 0;
  for (const InputRow& row : problem.rows) {
    transform_input(problem, row.values, scales, input);
    largest = std::max(largest, largest_of(input));
  }
  return largest;
}

// The mean square of what the scheme's rounding of activations does to each transformed input.
std::vector<double> input_noise(const FitProblem& problem, std::span<const float> scales) {
  constexpr size_t kTriedRows = 256;
  const size_t step = ceil_div(problem.rows.size(), kTriedRows) | 1;
  std::vector<double> noise(scales.size());
  std::vector<float> exact(scales.size());
  std::vector<float> rounded;
  ActivationRounding rounding = *problem.scheme.activations;
  if (rounding.has_stored_scale()) rounding.stored_scale = stored_scale_for(rounding, largest_input(problem, scales));
  double total = 0;
  for (size_t index = step / 2; index < problem.rows.size(); index += step) {
    const auto [values, weight] = problem.rows[index];
    transform_input(problem, values, scales, exact);
    rounded = exact;
    reference::round_activations(rounding, rounded);
    for (size_t i = 0; i < exact.size(); ++i) noise[i] += std::pow(weight * (rounded[i] - exact[i]), 2);
    total += weight * weight;
  }
  for (double& value : noise) value = total == 0 ? 0 : value / total;
  return noise;
}

// One choice of scales.
struct Trial {
  std::vector<float> scales;
  ErrorFeedback feedback;

  Trial(const FitProblem& problem, std::vector<float> own_scales)
      : scales(std::move(own_scales)),
        feedback(problem.moments.transformed(scales, rotation_of(problem.scheme)), problem.scheme.weights) {}

  // The error that it leaves in the outputs of these rows.
  double cost(const FitProblem& problem, std::vector<float> sample) const {
    scale_and_rotate(sample, scales, problem.scheme);
    const float outer =
        problem.scheme.weights.has_outer_scale() ? scale_search::outer_scale_for(largest_of(sample)) : 1;
    const size_t step = kPanelRows * scales.size();
    WeightPanel panel;
    double total = 0;
    for (size_t first = 0; first < sample.size(); first += step)
      total += feedback.round(std::span(sample).subspan(first, std::min(step, sample.size() - first)), outer, panel);
    if (!problem.scheme.activations) return total;
    const std::vector<double> noise = input_noise(problem, scales);
    return std::inner_product(noise.begin(), noise.end(), column_squares(sample, scales.size()).begin(), total);
  }
};

Trial best_trial(const FitProblem& problem, ThreadPool& pool) {
  if (!problem.snap_scales) return {problem, std::vector<float>(problem.moments.size, 1)};
  constexpr std::array kStrengths = {0.0, 0.15, 0.3, 0.5};
  const std::vector<float> sample = sample_rows(problem.matrices);
  std::array<std::optional<Trial>, kStrengths.size()> trials;
  std::array<double, kStrengths.size()> costs{};
  pool.run(kStrengths.size(), [&](int index, int) {
    trials[index].emplace(problem, scales_of_strength(problem, sample, kStrengths[index]));
    costs[index] = trials[index]->cost(problem, sample);
  });
  return std::move(*trials[std::ranges::min_element(costs) - costs.begin()]);
}

}  // namespace

Fit fit_matrices(const FitProblem& problem, ThreadPool& pool) {
  const Trial trial = best_trial(problem, pool);
  const size_t size = problem.moments.size;
  const auto for_each_panel = [&](const FitMatrix& matrix, FunctionRef<void(int, std::span<const float>, int)> visit) {
    const int height = matrix.floats->rows();
    const int undivided = height - static_cast<int>(matrix.row_divisors.size());
    pool.run(ceil_div(height, kPanelRows), [&](int index, int worker) {
      const Range rows = {index * kPanelRows, std::min(height, (index + 1) * kPanelRows)};
      std::vector<float> values = read_floats(matrix, rows);
      for (int row = std::max(rows.begin, undivided); row < rows.end; ++row) {
        const float divisor = matrix.row_divisors[row - undivided];
        for (float& value : std::span(values).subspan((row - rows.begin) * size, size)) value /= divisor;
      }
      scale_and_rotate(values, trial.scales, problem.scheme);
      visit(rows.begin, values, worker);
    });
  };

  float outer = problem.outer_scale.value_or(1);
  if (problem.scheme.weights.has_outer_scale() && !problem.outer_scale) {
    std::vector<float> largest(pool.size());
    for (const FitMatrix& matrix : problem.matrices) {
      for_each_panel(matrix, [&](int, std::span<const float> values, int worker) {
        largest[worker] = std::max(largest[worker], largest_of(values));
      });
    }
    outer = scale_search::outer_scale_for(largest_of(largest));
  }

  Fit fit{.scales = trial.scales, .largest_input = largest_input(problem, trial.scales)};
  std::vector<WeightPanel> panels(pool.size());
  for (const FitMatrix& matrix : problem.matrices) {
    const auto fitted = std::make_shared<FittedWeights>(problem.scheme.weights, matrix.floats->rows(), size, outer);
    for_each_panel(matrix, [&](int first_row, std::span<const float> values, int worker) {
      trial.feedback.round(values, outer, panels[worker]);
      fitted->store(first_row, panels[worker]);
    });
    fit.matrices.push_back(fitted);
  }
  return fit;
}

}  // namespace nybble
