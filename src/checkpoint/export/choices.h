#pragma once

// The flags of `nybble quantize` that change which layers are quantized, or in what groups.

#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/export/spelling.h"

namespace nybble {

// `floats` is the checkpoint without --quantization, once a model has been described from it.
std::shared_ptr<const WeightSource> floats_of(Checkpoint& floats, const std::string& module, const WeightSource& shape);

// Quantizes the head too, in the format of this name, and with the other layers' rounding of activations.
void add_head(QuantizedModules& modules, Checkpoint& floats, const Module& head, const std::string& format);

// --quantize-embeddings: the table in int8 or int4, whatever the format of the layers. `tensors` are those of `floats`.
void add_table(QuantizedModules& modules, Checkpoint& floats, const TensorStore& tensors,
               const std::string& format_name, int vocabulary, int width);

// --ignore. Each pattern must match one of the modules or of the model's `other_layers`.
void leave_as_floats(QuantizedModules& modules, const std::vector<std::string>& patterns,
                     std::vector<std::string> other_layers);

// --static-activations: rounds inputs to the weights' own format. Calibration must then measure the scales.
void make_activations_static(QuantizedModules& modules);

// --group-size
void regroup(QuantizedModules& modules, Checkpoint& floats, int group);

}  // namespace nybble
