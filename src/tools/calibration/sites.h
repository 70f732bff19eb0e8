#pragma once

// Finds in a model's Program the GEMMs that can be calibrated, and for each the earlier layer, if any, that can scale
// or rotate its inputs at no cost. calibrate.cpp goes by these, so it knows no family.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/export/choices.h"
#include "ops/program.h"

namespace nybble {

// An RMS norm that one GEMM alone reads. Its gains are `offset` more than what is stored.
struct ScalableNorm {
  std::string tensor;
  Element type = Element::kBF16;
  std::vector<float> stored;
  float offset = 0;

  // The nearest that its type holds, for an output that is divided by `scale`.
  float stored_for(size_t index, float scale) const;
  // Changes each scale to that which stored_for() really gives.
  void snap(std::span<float> scales) const;
};

struct Site {
  std::vector<std::vector<std::string>> members;  // the quantized modules of each expert, or of the one layer
  std::optional<ScalableNorm> norm;
  // The site whose weights can change this one's inputs. For a down projection that is its gate and up, in each member
  // of which the last rows of the last module are the up rows. For attention's output it is the one with `values`.
  std::string feeder;
  std::string values;       // a module, whose outputs attention only mixes among tokens
  int values_rotation = 0;  // the largest Hadamard block that stays within a head
  bool is_feeder = false;
  bool is_alone = false;  // no other GEMM has the same input, so no engine fuses it with one
};

// By the module of a GEMM's first part.
std::map<std::string, Site> find_sites(const Program& program, Checkpoint& floats, const TensorStore& tensors,
                                       const QuantizedModules& modules);

}  // namespace nybble
