#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/tensor_store.h"
#include "formats/weights.h"

namespace nybble {

// A linear layer of the model, by the name that the checkpoint gives it.
struct Module {
  std::string name;
  int outputs = 0;
  int inputs = 0;
};

struct ModuleWeights {
  Scheme scheme;
  std::shared_ptr<const WeightSource> source;
};

// How one producer spells quantized layers, in the config and in tensors.
class Dialect {
 public:
  virtual ~Dialect() = default;

  // What --quantization may call it, the usual name first.
  virtual std::vector<std::string> names() const = 0;

  // By the config alone: what dummy weights follow.
  virtual bool skips(const std::string& module) const = 0;
  virtual Scheme declared_scheme(const Module& module) const = 0;

  // Takes the tensors of a module that has no plain float weight.
  virtual ModuleWeights read(TensorStore& tensors, const Module& module) const = 0;
};

// The reader for a config's quantization_config; null if there is none.
std::unique_ptr<Dialect> open_dialect(const Setting& quantization);

std::unique_ptr<Dialect> open_awq(const Setting& quantization);
std::unique_ptr<Dialect> open_quark(const Setting& quantization);

std::vector<std::string> read_names(const Setting& list);
bool matches_glob(const std::string& pattern, const std::string& module);
// Whether the pattern, which may be a glob, matches whole parts of the dotted name: "mlp.gate" is not in
// "mlp.gate_proj".
bool matches_part(const std::string& pattern, const std::string& module);

}  // namespace nybble
