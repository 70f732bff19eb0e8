#pragma once

// The layout of weights. A matrix is a list of strips of 32 rows, in which the rows of gate and up take turns. A strip
// holds, one after another:
//
//   codes      [chunk of 32 inputs][piece of 16 bytes][row], so that neighbouring work-items read neighbouring bytes
//   scales     [group][row], or [group][2] where blocks of 16 rows share them, in the format's own type
//   zeros      [group][row], as wide as a code
//   constants  [row][a factor for the sum, the bias], in fp32
//
// A row's chunk is a little-endian string of its codes, but for floats of six bits. There a word holds eight
// values, four in each half: value j has the top three bits of its magnitude from bit 3j, and its sign at bit 12 + j.
// The two low bits follow in two words, as a piece of 8 bytes.
//
// The emulation's strips hold 32 rows of PlainLayout in place of the first three.

#include <string>

#include "backends/opencl/device/arguments.h"
#include "formats/plain_weights.h"
#include "ops/linear.h"

namespace nybble::opencl {

// The least inputs that can have a scale of their own.
inline constexpr int kShortestRun = 16;

class StripLayout {
 public:
  StripLayout(const LinearProblem& problem, bool is_plain);

  const Strips& strips() const { return strips_; }
  bool is_plain() const { return is_plain_; }
  int count() const { return ceil_div(strips_.outputs, int{kStripRows}); }
  uint64_t bytes() const { return uint64_t{strips_.bytes} * count(); }
  // The inputs of a chunk that surely share a scale.
  int run() const { return format_.group % kChunk == 0 ? int{kChunk} : kShortestRun; }
  // For the kernels that read it.
  std::string defines() const;

  // `to` has room for these strips.
  void pack(ThreadPool& pool, const LinearLayer& layer, Range strips, uint8_t* to) const;

 private:
  void pack_codes(const WeightPanel& panel, int row, uint8_t* strip, int place) const;
  void pack_scales(const WeightPanel& panel, int row, uint8_t* strip, int place) const;

  WeightFormat format_;
  PlainLayout plain_;
  bool is_plain_;
  bool has_bands_;
  Strips strips_;
};

// The name that kernels know an element by.
std::string macro_of(Element element);

}  // namespace nybble::opencl
