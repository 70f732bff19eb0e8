#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "base/function_ref.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/platform.h"
#include "ops/step.h"
#include "ops/work.h"

namespace nybble {

struct BackendOptions {
  int threads = 1;
  Arithmetic arithmetic;
  StepLimits limits;
  bool dummy_weights = false;  // the values do not matter, so a device may make most of them by itself
  bool bf16_queries = false;   // has the host's emulation round queries as a GPU does, to be compared with one
};

// A device and its kernels. It outlives the layers and matrices that it made.
class Backend {
 public:
  virtual ~Backend() = default;

  // The type of activations between layers. The residual stream and the logits are always fp32.
  virtual Element activation_type() const = 0;

  virtual Matrix allocate(Element type, int rows, int columns) = 0;
  // Dense rows of fp32, converted from or to the matrix's type. Both wait for the work before them.
  virtual void upload(std::span<const float> values, const Matrix& matrix) = 0;
  virtual void download(const Matrix& matrix, std::span<float> values) = 0;

  // `kernel` is a row of the kernel table that accepted the layer's problem.
  virtual std::unique_ptr<Linear> load_bank(std::string_view kernel, const LinearBank& bank) = 0;
  std::unique_ptr<Linear> load_linear(std::string_view kernel, const LinearLayer& layer) {
    return load_bank(kernel, LinearBank::of(layer));
  }
  virtual std::unique_ptr<Router> load_router(const Routing& routing) = 0;
  virtual std::unique_ptr<Attention> load_attention(std::string_view kernel, const AttentionLayer& layer) = 0;

  // Starts `ops`, which call the layers and the ops below. What they call must follow from the step's counts of rows
  // and outputs alone: a device may record the calls once and replay them. Two steps may be unfinished at a time.
  virtual void start_step(const Step& step, FunctionRef<void()> ops) = 0;
  // Waits for the oldest unfinished step, and returns its sampled tokens.
  virtual std::span<const int32_t> finish_step() = 0;
  // Of the step that finished last, for one of its outputs that asked for them.
  virtual const TokenScores& scores(int output) const = 0;
  // Whether start_step returns before the work is done, so that planning a step ahead pays.
  virtual bool is_asynchronous() const = 0;

  // Copies the step's output rows of one fp32 matrix to the first rows of another.
  virtual void gather_outputs(const Matrix& from, const Matrix& to) = 0;
  // Epilogue::kGated on its own, for gate and up of different schemes. `gate_up` is of the activation type.
  virtual void gate(const Gating& gating, const Matrix& gate_up, const Matrix& output, int rows) = 0;
  // From fp32 to the activation type.
  virtual void narrow(const Matrix& from, const Matrix& to, int rows) = 0;
  // Draws a token for each output of the step. Biases, penalties and masks are applied to `logits` in place.
  virtual void sample(const Matrix& logits) = 0;

  // Seconds that each of `runs` runs of `ops` took, after one to warm up.
  virtual std::vector<double> time(FunctionRef<void()> ops, int runs) = 0;
  // Since the start. Only the CPU's fast kernels count theirs.
  virtual Work work() const { return {}; }
};

// Row strides are multiples of this, which keeps every row aligned.
inline constexpr int kRowAlignment = 16;

}  // namespace nybble
