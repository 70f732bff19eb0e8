#pragma once

// Quantizes the matrices of one GEMM to suit its inputs, for calibrate.cpp: it chooses a scale for each input, as in
// AWQ, and then rounds with error feedback.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/weights.h"
#include "tools/calibration/moments.h"

namespace nybble {

struct FitMatrix {
  std::string module;
  std::shared_ptr<const WeightSource> floats;
  std::vector<float> row_divisors;  // of its last rows, whose outputs a later layer wants smaller
};

struct FitProblem {
  Scheme scheme;
  std::vector<FitMatrix> matrices;
  Moments moments;                   // damped
  std::span<const InputRow> rows;    // to try a rounding of activations on
  std::optional<float> outer_scale;  // if absent, they get one of their own
  // Set if an earlier layer can divide the inputs. It changes scales to the nearest by which that one can.
  std::function<void(std::span<float>)> snap_scales;
};

struct Fit {
  std::vector<std::shared_ptr<const WeightSource>> matrices;
  std::vector<float> scales;  // by which the inputs must now be divided
  float largest_input = 0;    // after that and any rotation; measured only if the scheme stores a scale for inputs
};

Fit fit_matrices(const FitProblem& problem, ThreadPool& pool);

}  // namespace nybble
