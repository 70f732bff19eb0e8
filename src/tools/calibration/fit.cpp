#include "tools/calibration/fit.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/emulation.h"
#include "base/error.h"
#include "formats/derived_weights.h"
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

std::vector<float> read_floats(const FitMatrix& matrix, Range rows) {
  WeightPanel panel;
  matrix.floats->read_rows(rows, panel);
  if (!std::isfinite(largest_of(panel.values))) fail("tensor {}.weight is not finite", matrix.module);
  return std::move(panel.values);
}

void scale_and_rotate(std::span<float> rows, const InputChange& change) {
  const std::vector<float>& scales = change.scales;
  for (size_t first = 0; first < rows.size(); first += scales.size()) {
    for (size_t i = 0; i < scales.size(); ++i) rows[first + i] *= scales[i];
  }
  if (change.rotation.size != 0) rotate_weights(change.rotation.size, rows);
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
  const int size = problem.moments.size();
  std::vector<double> octaves = column_squares(sample, size);
  const double least = 1e-3 * std::reduce(octaves.begin(), octaves.end()) / size + 1e-30;
  for (int i = 0; i < size; ++i) octaves[i] = strength / 2 * std::log2(problem.moments.at(i, i) / (octaves[i] + least));
  const double mean = std::reduce(octaves.begin(), octaves.end()) / size;
  std::vector<float> scales(size);
  for (int i = 0; i < size; ++i) scales[i] = std::exp2(std::clamp(octaves[i] - mean, -kMostOctaves, kMostOctaves));
  problem.snap_scales(scales);
  return scales;
}

void transform_input(const float* values, const InputChange& change, std::span<float> result) {
  for (size_t i = 0; i < result.size(); ++i) result[i] = values[i] / change.scales[i];
  if (change.rotation.size != 0) rotate_weights(change.rotation.size, result);
}

float largest_input(const FitProblem& problem, const InputChange& change) {
  if (!problem.scheme.activations || !problem.scheme.activations->has_stored_scale()) return 0;
  std::vector<float> input(change.scales.size());
  float largest = 0;
  for (const InputRow& row : problem.rows) {
    transform_input(row.values, change, input);
    largest = std::max(largest, largest_of(input));
  }
  return largest;
}

// The mean square of what the scheme's rounding of activations does to each transformed input.
std::vector<double> input_noise(const FitProblem& problem, const InputChange& change) {
  constexpr size_t kTriedRows = 256;
  const size_t step = ceil_div(problem.rows.size(), kTriedRows) | 1;
  std::vector<double> noise(change.scales.size());
  std::vector<float> exact(noise.size());
  std::vector<float> rounded;
  ActivationRounding rounding = *problem.scheme.activations;
  if (rounding.has_stored_scale()) rounding.stored_scale = stored_scale_for(rounding, largest_input(problem, change));
  double total = 0;
  for (size_t index = step / 2; index < problem.rows.size(); index += step) {
    const auto [values, weight] = problem.rows[index];
    transform_input(values, change, exact);
    rounded = exact;
    reference::round_activations(rounding, rounded);
    for (size_t i = 0; i < exact.size(); ++i) noise[i] += std::pow(weight * (rounded[i] - exact[i]), 2);
    total += weight * weight;
  }
  for (double& value : noise) value = total == 0 ? 0 : value / total;
  return noise;
}

// One choice of scales and rotation.
struct Trial {
  InputChange change;
  ErrorFeedback feedback;
  double cost = 0;  // the error that it leaves in the outputs of the sampled rows

  Trial(const FitProblem& problem, InputChange own, const Workers& workers)
      : change(std::move(own)),
        feedback(problem.moments.transformed(change.scales, change.rotation.size, workers.pool), problem.scheme.weights,
                 workers) {}

  void judge(const FitProblem& problem, std::vector<float> sample) {
    if (sample.empty()) return;
    scale_and_rotate(sample, change);
    const float outer =
        problem.scheme.weights.has_outer_scale() ? scale_search::outer_scale_for(largest_of(sample)) : 1;
    const size_t step = kPanelRows * change.scales.size();
    WeightPanel panel;
    for (size_t first = 0; first < sample.size(); first += step)
      cost += feedback.round(std::span(sample).subspan(first, std::min(step, sample.size() - first)), outer, panel);
    if (!problem.scheme.activations) return;
    const std::vector<double> noise = input_noise(problem, change);
    cost = std::inner_product(noise.begin(), noise.end(), column_squares(sample, noise.size()).begin(), cost);
  }
};

Trial best_scales(const FitProblem& problem, InputRotation rotation, const std::vector<float>& sample,
                  const Workers& workers) {
  std::vector<Trial> trials;
  trials.emplace_back(problem, InputChange{std::vector<float>(problem.moments.size(), 1), rotation}, workers);
  for (const double strength : {0.15, 0.3, 0.5}) {
    if (problem.snap_scales)
      trials.emplace_back(problem, InputChange{scales_of_strength(problem, sample, strength), rotation}, workers);
  }
  workers.pool.run(static_cast<int>(trials.size()), [&](int index, int) { trials[index].judge(problem, sample); });
  return std::move(*std::ranges::min_element(trials, {}, &Trial::cost));
}

Trial best_trial(const FitProblem& problem, const Workers& workers) {
  // A smaller gain may be the luck of the sample.
  constexpr double kWorthwhile = 0.98;
  const bool has_choice = problem.snap_scales || problem.rotations.size() > 1;
  const std::vector<float> sample = has_choice ? sample_rows(problem.matrices) : std::vector<float>{};
  Trial best = best_scales(problem, problem.rotations.front(), sample, workers);
  for (const InputRotation& rotation : std::span(problem.rotations).subspan(1)) {
    if (Trial next = best_scales(problem, rotation, sample, workers); next.cost < kWorthwhile * best.cost)
      best = std::move(next);
  }
  return best;
}

}  // namespace

Fit fit_matrices(const FitProblem& problem, const Workers& workers) {
  ThreadPool& pool = workers.pool;
  const Trial trial = best_trial(problem, workers);
  const size_t size = problem.moments.size();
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
      scale_and_rotate(values, trial.change);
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

  Fit fit{.change = trial.change, .largest_input = largest_input(problem, trial.change)};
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

void require_finite(const FitMatrix& matrix) { read_floats(matrix, {0, matrix.floats->rows()}); }

std::shared_ptr<const WeightSource> with_rotated_outputs(const FitMatrix& matrix, int size) {
  const int height = matrix.floats->rows();
  const size_t width = matrix.floats->columns();
  std::vector<float> weights = read_floats(matrix, {0, height});
  std::vector<float> line(height);
  for (size_t column = 0; column < width; ++column) {
    for (int row = 0; row < height; ++row) line[row] = weights[row * width + column];
    rotate_weights(size, line);
    for (int row = 0; row < height; ++row) weights[row * width + column] = line[row];
  }
  return std::make_shared<ComputedWeights>(Element::kF32, height, width,
                                           [width, weights = std::move(weights)](Range rows, float* values) {
                                             std::copy_n(&weights[rows.begin * width], rows.size() * width, values);
                                           });
}

}  // namespace nybble
