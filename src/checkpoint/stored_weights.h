#pragma once

// Views that describe how a producer laid a matrix out, so that a dialect is a description and not a loop.

#include <optional>

#include "checkpoint/safetensors.h"
#include "formats/weights.h"

namespace nybble {

// Which index of the weight matrix a 2-D tensor's rows stand for.
enum class Major { kOutputs, kInputs };

// Codes or zero points. Each row of the tensor is a little-endian string of fields.
struct FieldView {
  Tensor tensor;
  Major major = Major::kOutputs;
  bool awq_order = false;  // the nibbles of a word hold fields 0, 2, 4, 6, 1, 3, 5, 7
};

struct ScaleView {
  Tensor tensor;
  Major major = Major::kOutputs;
};

// Decodes `count` floats or scales of the given format, from element `first` of a tensor.
void read_floats(const Tensor& tensor, Element element, size_t first, size_t count, float* values);

class FloatWeights : public WeightSource {
 public:
  explicit FloatWeights(Tensor tensor);
  ~FloatWeights() override { MappedFile::evict(tensor_.bytes); }

  void read(Range rows, Range columns, WeightPanel& panel) const override;

 private:
  Tensor tensor_;
};

class PackedWeights : public WeightSource {
 public:
  PackedWeights(const WeightFormat& format, int rows, int columns, FieldView codes, ScaleView scales,
                std::optional<FieldView> zeros = std::nullopt);
  ~PackedWeights() override;

  void read(Range rows, Range columns, WeightPanel& panel) const override;

 private:
  FieldView codes_;
  ScaleView scales_;
  std::optional<FieldView> zeros_;
};

}  // namespace nybble
