#pragma once

// Quantizes the matrices of one GEMM to suit its inputs, for calibrate.cpp: it chooses a scale for each input, as in
// AWQ, and a rotation, and then rounds with error feedback.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/weights.h"
#include "tools/calibration/moments.h"

namespace nybble {

// Of blocks of inputs, by a Hadamard matrix.
struct InputRotation {
  int size = 0;            // 0 for none
  bool is_folded = false;  // into an earlier layer's weights, and so not applied at run time
};

// Inputs are divided by the scales and then rotated, and the weights make up for both.
struct InputChange {
  std::vector<float> scales;
  InputRotation rotation;
};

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
  // To choose from, in place of the scheme's. The cheaper ones come first.
  std::vector<InputRotation> rotations;
  // Set if an earlier layer can divide the inputs. It changes scales to the nearest by which that one can.
  std::function<void(std::span<float>)> snap_scales;
};

struct Fit {
  std::vector<std::shared_ptr<const WeightSource>> matrices;
  InputChange change;
  float largest_input = 0;  // after that; measured only if the scheme stores a scale for inputs
};

Fit fit_matrices(const FitProblem& problem, const Workers& workers);

// Fails with the tensor's name, unless all its floats are finite.
void require_finite(const FitMatrix& matrix);

// The floats of a layer whose outputs come out rotated, in blocks of `size`.
std::shared_ptr<const WeightSource> with_rotated_outputs(const FitMatrix& matrix, int size);

}  // namespace nybble
