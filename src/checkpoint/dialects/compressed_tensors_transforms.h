#pragma once

// compressed-tensors' lists of target modules, and the rotations of its transform_config. compressed_tensors.cpp asks
// which group and which rotation each module has.

#include <map>
#include <optional>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/dialects/names.h"

namespace nybble {

// A list of module names, "re:" patterns and class names, as compressed-tensors writes it.
class Targets {
 public:
  // Smaller is closer: a name, then the patterns in their alphabetical order, then the class.
  using Match = std::pair<int, std::string>;
  inline static const Match kNo = {3, ""};

  explicit Targets(const Setting& list);

  Match match(const std::string& module) const;

 private:
  std::vector<std::string> names_;
  std::map<std::string, NameRegex> patterns_;
};

// The transforms of a transform_config that are left to run time. Only those of a layer's input are accepted.
class OnlineTransforms {
 public:
  explicit OnlineTransforms(const Setting& config);

  std::optional<Rotation> rotation_of(TensorStore* tensors, const Module& module);

 private:
  struct Transform {
    std::string name;
    Setting scheme;
    Targets targets;
    Targets ignored;
    bool inverse;
  };

  Rotation read(TensorStore& tensors, const Module& module, const Transform& transform, int size);

  std::vector<Transform> transforms_;
  std::map<std::pair<std::string, bool>, Rotation> read_;  // by tensor, and whether it is transposed
};

}  // namespace nybble
