#pragma once

// `nybble quantize --calibration`: runs the float model over some text, and rounds each layer to suit the inputs that
// it had there.

#include "checkpoint/export/export.h"
#include "engine/plan.h"
#include "tools/calibration/accelerator.h"
#include "tools/calibration/texts.h"

namespace nybble {

// The model of floats that is being quantized.
struct FloatModel {
  std::filesystem::path folder;
  EngineOptions options;  // with no quantization
  Checkpoint& checkpoint;
  const Program& program;
  Accelerator* accelerator = nullptr;
};

// Gives the modules new weights and any stored scales of their inputs, takes online rotations from those that they do
// not help, and adds the norms that changed. All the text is one step on the CPU, with the help of any GPU, in which a
// layer's floats are loaded only while it runs.
void calibrate(const FloatModel& model, const Sequences& text, QuantizedModules& modules, Additions& additions,
               bool measures_kv);

}  // namespace nybble
