#pragma once

// Measures how much rounding some of a model's layers changes its answers, for bit_budget.cpp.

#include <map>
#include <string>
#include <vector>

#include "tools/calibration/calibrate.h"

namespace nybble {

using ModuleFormats = std::map<std::string, WeightFormat>;

struct RoundingTrial {
  ModuleFormats formats;
  uint64_t bytes = 0;  // of those modules, to show progress by
};

// For each trial, the KL divergence from the floats when only its modules are rounded, and plainly. Each is one run of
// the whole model over the first thousand or so tokens of the text.
std::vector<double> measure_divergences(const FloatModel& model, const Sequences& text,
                                        const std::vector<RoundingTrial>& trials);

// The values that these rows of codes stand for.
std::vector<float> rounded_rows(const WeightSource& quantized, Range rows);

}  // namespace nybble
