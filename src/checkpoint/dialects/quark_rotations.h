#pragma once

// Reads the rotations that AMD Quark leaves to be applied to a layer's input at run time, for quark.cpp.

#include <map>

#include "checkpoint/dialects/dialect.h"

namespace nybble {

// The online part of Quark's rotation algorithm.
class QuarkRotations {
 public:
  explicit QuarkRotations(const Setting& algorithm);

  void add(TensorStore* tensors, const Module& module, InputTransform& transform);

 private:
  bool rotates(const std::string& module) const;
  const Rotation& read(TensorStore& tensors, const Module& module, int size);

  Setting config_;
  bool tuned_;
  std::vector<std::string> listed_;
  std::map<std::string, Rotation> read_;  // by tensor
};

}  // namespace nybble
