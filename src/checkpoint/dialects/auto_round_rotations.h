#pragma once

// The rotations that auto-round leaves to run time, under `rotation_config` and `spinquant_config`. The auto-round
// dialect asks for that of each layer.

#include <map>
#include <optional>

#include "checkpoint/dialects/dialect.h"

namespace nybble {

class AutoRoundRotations {
 public:
  // `model` is the config of the language model.
  AutoRoundRotations(const Setting& quantization, Setting model);

  // Dummy weights have no tensors.
  std::optional<Rotation> rotation_of(TensorStore* tensors, const Module& module, bool quantized);
  // SpinQuant saves the matrices that it has folded into the weights.
  bool is_leftover(const std::string& tensor) const;
  void check_fp8_kv() const;

 private:
  enum class Kind {
    kNone,
    kEachQuantized,  // the backend "transform": a layer is rotated as it is quantized
    kEachInBlock,    // the backend "inplace", with nothing fused
    kFused,          // "inplace" with the residual stream rotated, which leaves o_proj and down_proj
    kEitherUnfused,  // one of the first two, and nothing tells which
    kSpinQuant,
  };

  void tell_backend(const TensorStore& tensors);
  void require_backends_agree(const Module& module, bool quantized) const;
  std::optional<Rotation> in_place(const Module& module);
  Rotation stored_random(TensorStore* tensors, const Module& module);
  Rotation across_heads(const Module& module);
  std::optional<Rotation> spinquant(TensorStore* tensors, const Module& module, bool quantized);
  Rotation spinquant_hadamard(TensorStore* tensors, const Module& module, int size);
  const Rotation& shared(const std::string& key, FunctionRef<Rotation()> make);

  Kind kind_ = Kind::kNone;
  Setting config_;  // of the rotation
  Setting block_;
  Setting model_;
  bool random_ = false;
  bool may_be_in_place_ = false;          // whatever the config suggests, until the tensors have been looked at
  std::map<std::string, Rotation> made_;  // by tensor, or by what describes the matrix
};

}  // namespace nybble
