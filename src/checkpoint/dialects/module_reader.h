#pragma once

// What the dialects share for reading one quantized layer: its codes, scales and zero points, checked for type and
// shape, and stored rotation matrices.

#include <string>
#include <string_view>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/stored_weights.h"

namespace nybble {

// Takes the tensors of one module, each named by its last part, in the shapes that the scheme and a packing call for.
class ModuleReader {
 public:
  ModuleReader(TensorStore& tensors, Module module, Scheme scheme)
      : store_(tensors), module_(std::move(module)), scheme_(std::move(scheme)) {}

  Scheme& scheme() { return scheme_; }
  bool has(std::string_view name) const { return store_.find(full(name)) != nullptr; }

  // Of several names for one tensor, the first that is stored, or else the last.
  std::string_view first_of(std::initializer_list<std::string_view> names) const;

  // Codes in the element's own type, or as bytes.
  void codes(std::string_view name, const Packing& packing = {});
  // Integer codes in 32-bit words.
  void code_words(std::string_view name, const Packing& packing);
  // Sets the scheme's type of float scales to the stored one. The lines may be padded to `padded_groups`.
  void scales(std::string_view name, Major major = Major::kOutputs, int padded_groups = 0);
  void zeros(std::string_view name, const Packing& packing);
  void zero_words(std::string_view name, const Packing& packing, int padded_groups = 0);
  // The group of each input. Scattered groups are gathered by reordering the inputs.
  void group_indices(std::string_view name);
  void outer_scale(float scale) { packed_.outer_scale = scale; }

  // If the rounding has a stored scale, takes it: under the second name where that is the outer of two levels.
  void input_scale(std::string_view name, std::string_view outer_name = "");

  // A tensor of one number. A scale must be finite and above zero.
  float scalar_scale(std::string_view name);
  int scalar_zero(std::string_view name, int least, int most);
  std::vector<float> vector(std::string_view name, const Dtypes& dtypes, int size);

  ModuleWeights finish();

 private:
  std::string full(std::string_view name) const { return module_.name + "." + std::string(name); }
  FieldView fields(std::string_view name, const Dtypes& dtypes, int word_bits, const Packing& packing, int rows,
                   int columns);
  Dtypes element_dtypes(const Packing& packing) const;

  TensorStore& store_;
  Module module_;
  Scheme scheme_;
  PackedTensors packed_;
};

// A tensor that modules share is saved under the first of them alone. Gives the module's own name if there is none.
std::string find_shared(TensorStore& tensors, const Module& module, const std::string& ending, const Shape& shape);

// A square matrix in a tensor, times `factor`. A tensor that is missing gives the identity, and fails the audit later.
// With `order`, entry (i, j) is the stored (order[i], order[j]).
Rotation read_rotation(const Tensor& matrix, double factor, bool transposed = false,
                       const std::vector<float>& order = {});

// What dummy weights get in place of a stored matrix: a rotation that costs as much to apply.
Rotation dummy_rotation(int size, bool hadamard);

// A group size. The config's -1, for one scale over all inputs, gives 0.
int read_group(const Setting& setting, int fallback = 0);
// A group size for activations, which every back end can round in groups of these sizes.
int read_activation_group(const Setting& setting);
// [rows, inputs] of a block that shares a scale.
void read_block_shape(const Setting& setting, WeightFormat& format);

}  // namespace nybble
