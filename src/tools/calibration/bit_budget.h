#pragma once

// `nybble quantize --bits`: spends what the average allows on finer formats for the layers that matter most.

#include "tools/calibration/calibrate.h"

namespace nybble {

// Codes, scales and zero points, over all these modules.
double bits_a_weight(const QuantizedModules& modules);

// Fails if the modules take more than `bits` as they are.
void require_within_budget(const QuantizedModules& modules, double bits);

// Gives some modules smaller groups or int8, and plainly rounded weights to match.
void spend_bits(const FloatModel& model, const Sequences& text, double bits, QuantizedModules& modules);

}  // namespace nybble
