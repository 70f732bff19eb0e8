#pragma once

#include <memory>
#include <string_view>

#include "formats/weights.h"

namespace nybble {

// Whether `name` is a format that float weights can be quantized to, as --quantization spells it.
bool is_quantizer_name(std::string_view name);
std::string quantizer_names();

// That format, for a layer with so many inputs.
WeightFormat quantizer_format(std::string_view name, int inputs);

// Float weights that are quantized as they are read. Each group is treated alone, so the ranges read change nothing.
class QuantizedWeights : public WeightSource {
 public:
  QuantizedWeights(std::shared_ptr<const WeightSource> floats, const WeightFormat& format)
      : WeightSource(format, floats->rows(), floats->columns()), floats_(std::move(floats)) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override;

 private:
  std::shared_ptr<const WeightSource> floats_;
};

}  // namespace nybble
