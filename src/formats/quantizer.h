#pragma once

// Quantizes float weights as they are read, with an optional Hadamard rotation. Checkpoint uses it for --quantization,
// and so `quantize` does too.

#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "formats/weights.h"

namespace nybble {

// Whether `name` is a format that float weights can be quantized to, as --quantization spells it.
bool is_quantizer_name(std::string_view name);
std::string quantizer_names();

// That format, for a layer with so many inputs.
WeightFormat quantizer_format(std::string_view name, int inputs);

// What --rotation asks for, which must fit the inputs of the layer that is named.
Rotation block_hadamard(int size, int inputs, std::string_view layer);

// Float weights times a block Hadamard matrix, which is its own inverse: rotated inputs give the same outputs.
class RotatedWeights : public WeightSource {
 public:
  RotatedWeights(std::shared_ptr<const WeightSource> floats, int size)
      : WeightSource({Element::kF32}, floats->rows(), floats->columns()), floats_(std::move(floats)), size_(size) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override;

 private:
  std::shared_ptr<const WeightSource> floats_;
  int size_;
};

// One outer scale for several matrices, since other engines want it equal across those that they fuse.
// It takes a pass over all of them, which is made when it is first asked for.
class SharedOuterScale {
 public:
  explicit SharedOuterScale(int threads) : threads_(threads) {}

  void add(std::shared_ptr<const WeightSource> floats) { members_.push_back(std::move(floats)); }
  float get();

 private:
  int threads_;
  std::vector<std::shared_ptr<const WeightSource>> members_;
  std::once_flag measured_;
  float scale_ = 1;
};

// Float weights that are quantized as they are read. Each group is treated alone, so the ranges read change nothing.
class QuantizedWeights : public WeightSource {
 public:
  // A format with an outer scale gets one of its own unless `outer` is given.
  QuantizedWeights(std::shared_ptr<const WeightSource> floats, const WeightFormat& format,
                   std::shared_ptr<SharedOuterScale> outer = nullptr);

  void read(Range rows, Range columns, WeightPanel& panel) const override;
  float outer_scale() const override { return outer_ ? outer_->get() : 1; }

 private:
  std::shared_ptr<const WeightSource> floats_;
  std::shared_ptr<SharedOuterScale> outer_;
};

}  // namespace nybble
