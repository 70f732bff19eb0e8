#pragma once

// The tensors and the quantization_config that export.cpp writes for a quantized layer, in a form that other engines
// read: compressed-tensors', Quark's for MXFP6, or the method mxfp4 for gpt-oss.

#include <functional>
#include <map>

#include "checkpoint/dialects/dialect.h"
#include "formats/kv_scales.h"

namespace nybble {

using QuantizedModules = std::map<std::string, ModuleWeights>;

// What a checkpoint gets beside its quantized modules.
struct Additions {
  std::map<std::string, std::vector<float>> norms;  // new values for these tensors, which keep their types
  std::map<std::string, KvScales> kv_scales;        // by attention module
  std::string tied_head;                            // shares the codes of a quantized embedding table
  int stacked_experts = 0;                          // in each module, if they stay stacked
};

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

// Fails if the modules are written as Quark, for a flag that needs compressed-tensors.
void require_compressed_tensors(const QuantizedModules& modules, std::string_view flag);

// What stands in place of a module's weight.
std::vector<ExportedTensor> spell_module(const QuantizedModules& modules, const Additions& additions,
                                         const std::string& name);

std::vector<ExportedTensor> spell_kv_scales(const Additions& additions);

Json spell_config(const QuantizedModules& modules, const Additions& additions,
                  const std::vector<std::string>& left_as_floats);

}  // namespace nybble
