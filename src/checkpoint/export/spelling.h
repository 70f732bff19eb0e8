#pragma once

// The tensors and the quantization_config that export.cpp writes for a quantized layer, in a form that other engines
// read: compressed-tensors', or Quark's for MXFP6.

#include <functional>
#include <map>

#include "checkpoint/dialects/dialect.h"

namespace nybble {

using QuantizedModules = std::map<std::string, ModuleWeights>;

// Panels hold a multiple of this many rows, but for the last.
inline constexpr int kExportedRows = 64;

// A tensor that is either constant, or made of the bytes of one panel after another.
struct ExportedTensor {
  Tensor header;
  std::vector<uint8_t> constant;
  std::function<std::vector<uint8_t>(const WeightPanel&)> from_panel;
  size_t bytes_a_panel = 0;
};

// Fails if the last group of its weights or of its inputs would be a partial one.
void require_whole_groups(const std::string& name, const ModuleWeights& module);

// What stands in place of a module's weight.
std::vector<ExportedTensor> spell_module(const QuantizedModules& modules, const std::string& name);

Json spell_config(const QuantizedModules& modules, const std::vector<std::string>& left_as_floats);

}  // namespace nybble
