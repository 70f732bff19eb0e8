#pragma once

// What the engine needs of a device: memory, the kernels of its table, collectives, and steps.

#include <memory>
#include <span>

#include "base/error.h"
#include "base/function_ref.h"
#include "formats/packed_matrix.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/platform.h"
#include "ops/portable_op.h"
#include "ops/ranks.h"
#include "ops/step.h"
#include "ops/work.h"

namespace nybble {

struct BackendOptions {
  int threads = 1;
  Arithmetic arithmetic;
  StepLimits limits;
  bool dummy_weights = false;  // the values do not matter, so a device may make most of them by itself
  bool bf16_queries = false;   // has the host's emulation round queries as a GPU does, to be compared with one
  bool replays_steps = true;   // if not, the host may take part in a step through download() and upload()
  RankGroup* ranks = nullptr;  // outlives the back end
};

// A device and its kernels. It outlives the layers and matrices that it made.
class Backend {
 public:
  virtual ~Backend() = default;

  // That of its platform.
  virtual Element activation_type() const = 0;

  virtual Matrix allocate(Element type, int rows, int columns) = 0;
  // Dense rows of fp32, converted from or to the matrix's type. Both wait for the work before them.
  virtual void upload(std::span<const float> values, const Matrix& matrix) = 0;
  virtual void download(const Matrix& matrix, std::span<float> values) = 0;

  // What every device has, and the last rows of the kernel table load. A tuned kernel is loaded by its own row.
  virtual std::unique_ptr<Linear> load_emulated(const GroupedLinear& grouped) = 0;
  virtual std::unique_ptr<Attention> load_emulated(const AttentionLayer& layer) = 0;
  virtual std::unique_ptr<OpKernel> load_portable(const OpProblem& problem) = 0;
  virtual std::unique_ptr<Router> load_router(const Routing& routing) = 0;

  // Starts `ops`, which call the layers and the ops below. What they call must follow from the step's pass and its
  // counts of rows and outputs: a device may record the calls once and replay them. Two steps may be unfinished at a
  // time.
  virtual void start_step(const Step& step, FunctionRef<void()> ops) = 0;
  // Waits for the oldest unfinished step, and returns its sampled tokens.
  virtual std::span<const int32_t> finish_step() = 0;
  // Of the step that finished last, for one of its outputs that asked for them.
  virtual const TokenScores& scores(int output) const = 0;
  // Whether start_step returns before the work is done, so that planning a step ahead pays.
  virtual bool is_asynchronous() const = 0;

  // Among several ranks, on a matrix that is no slice. This leaves all with the same sum of their fp32 rows.
  virtual void all_reduce(const Matrix& matrix, int rows) = 0;
  // The matrix has so many rows for each rank, in their order. Each has written its own, and gets the others'.
  virtual void all_gather(const Matrix& matrix, int rows) = 0;
  // Draws a token for each output of the step. Biases, penalties and masks are applied to `logits` in place.
  virtual void sample(const Matrix& logits) = 0;

  // The quantizers, for other engines, where the device can read their memory. Both take any wide floats, with any
  // alignment.
  virtual void quantize(const Matrix& /*weights*/, const PackedMatrix& /*packed*/) { refuse_foreign_memory(); }
  // Writes what a linear layer would multiply in place of each value.
  virtual void round(const ActivationRounding& /*rounding*/, const Matrix& /*from*/, const Matrix& /*to*/,
                     int /*rows*/) {
    refuse_foreign_memory();
  }
  // Later work goes to a stream of the caller's, behind the work so far. Without one, back to the back end's own.
  virtual void use_stream(std::optional<void*> /*stream*/) {}

  // Seconds that each of `runs` runs of `ops` took, after one to warm up.
  virtual std::vector<double> time(FunctionRef<void()> ops, int runs) = 0;
  // Since the start. Only the CPU's fast kernels count theirs.
  virtual Work work() const { return {}; }

 private:
  static void refuse_foreign_memory() { fail("this device cannot work in another program's memory"); }
};

// Row strides are multiples of this, which keeps every row aligned.
inline constexpr int kRowAlignment = 16;

}  // namespace nybble
