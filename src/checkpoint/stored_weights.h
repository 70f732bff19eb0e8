#pragma once

// The WeightSources over a checkpoint's mapped tensors. A dialect only describes how its producer packed codes, scales
// and zero points, and these unpack them into panels.

#include <optional>

#include "checkpoint/fetcher.h"
#include "formats/weights.h"

namespace nybble {

// Which index of the weight matrix a line of a tensor stands for.
enum class Major { kOutputs, kInputs };

// How the codes or zero points of a 2-D tensor are packed. Each line is a little-endian string of fields.
struct Packing {
  Major major = Major::kOutputs;
  bool runs_down = false;    // a line is a column of 32-bit words, not a row
  bool awq_order = false;    // the nibbles of a word hold fields 0, 2, 4, 6, 1, 3, 5, 7
  bool is_signed = false;    // two's complement
  bool whole_bytes = false;  // a field takes a byte, however narrow it is
  uint32_t word_offset = 0;  // was taken off each word
};

struct FieldView {
  Tensor tensor;
  Packing packing;
};

struct ScaleView {
  Tensor tensor;
  Major major = Major::kOutputs;
};

// Decodes `count` floats or scales of the given format, from element `first` of a tensor.
void read_floats(const Tensor& tensor, Element element, size_t first, size_t count, float* values);
// The same for a tensor of any ordinary type. BOOL reads as a sign, +1 or -1.
void read_numbers(const Tensor& tensor, size_t first, std::span<float> values);
// All of a small tensor.
std::vector<float> read_numbers(const Tensor& tensor);

class FloatWeights : public WeightSource {
 public:
  explicit FloatWeights(Tensor tensor);
  ~FloatWeights() override { MappedFile::evict(tensor_.bytes); }

  void read(Range rows, Range columns, WeightPanel& panel) const override;

 private:
  Tensor tensor_;
  Fetcher fetcher_;
};

struct PackedTensors {
  FieldView codes;
  ScaleView scales;
  // If the format has no zero points, these must all be neutral.
  std::optional<FieldView> zeros;
  float outer_scale = 1;
  std::vector<int32_t> order;  // if any, column j is read from the stored column order[j]
};

class PackedWeights : public WeightSource {
 public:
  PackedWeights(const WeightFormat& format, int rows, int columns, PackedTensors tensors)
      : WeightSource(format, rows, columns), tensors_(std::move(tensors)) {}
  ~PackedWeights() override;

  void read(Range rows, Range columns, WeightPanel& panel) const override;
  float outer_scale() const override { return tensors_.outer_scale; }

 private:
  void fetch(Range rows, Range columns) const;
  void read_codes(Range rows, Range columns, WeightPanel& panel) const;
  void read_scales(Range rows, Range groups, WeightPanel& panel) const;

  PackedTensors tensors_;
  Fetcher codes_;
  Fetcher scales_;
  Fetcher zeros_;
};

}  // namespace nybble
