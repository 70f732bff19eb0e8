#pragma once

// An op that brings its own implementations, and so runs on every device with no change to any back end. Its folder
// under ops/ has NAME.h with its parameters, NAME.cpp with its reference and its examples, and NAME.cl with one kernel
// that both CUDA and OpenCL compile. The build finds the folder by that kernel. docs/extending.md walks through one.

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "ops/op.h"
#include "ops/step.h"

namespace nybble {

inline constexpr int kMaxOpInputs = 4;

// The operands of one run of an op. Each is fp32 or of the back end's activation type, with any alignment.
struct OpCall {
  std::span<const Matrix> inputs;
  Matrix output;
  int rows = 0;  // of the output
};

// What a reference has beside its operands, which are all fp32 on the host.
struct OpHost {
  ThreadPool& pool;
  const Step* step = nullptr;  // null outside a step
  float* state = nullptr;      // state_floats() for each slot, or the rows of a cache
};

// Blocks of threads, and the scalars that the kernel reads as args.ints and args.floats.
struct PortableLaunch {
  std::array<int, 3> blocks = {1, 1, 1};
  std::array<int, 6> ints{};
  std::array<float, 4> floats{};
};

class PortableOp : public Op {
 public:
  // Its parameters in a few words, for `explain`.
  virtual std::string describe() const { return ""; }
  // Rows of its inputs that make one of its output.
  virtual int inputs_a_row() const { return 1; }
  // Of recurrent state, for each slot that Step::loaded_slots and Step::stored_slots name.
  virtual int64_t state_floats() const { return 0; }
  // In place of that, an op may cache its last input for each token, in the activation type and in pages of this kind
  // of KV. All rows of a step are cached before any is read, so its kernel is launched twice.
  virtual int cached_columns() const { return 0; }
  virtual int kv_kind() const { return 0; }
  // Only the last of each so many tokens is cached. It divides a page, or is a multiple of one.
  virtual int entry_tokens() const { return 1; }
  int page_entries() const { return std::max(1, kPageTokens / entry_tokens()); }
  bool mixes_rows() const override { return state_floats() > 0 || cached_columns() > 0; }
  // Of a slot, or of a page.
  size_t state_bytes(Element activation_type) const {
    return sizeof(float) * state_floats() +
           size_t{1} * page_entries() * cached_columns() * bit_width(activation_type) / 8;
  }

  // The definition of the op: plain, and summed in fp64.
  virtual void reference(const OpCall& call, const OpHost& host) const = 0;

  // If not, compile/ places it on the host beside a GPU.
  virtual bool has_gpu_kernel() const { return true; }
  // Its weights, as the kernel reads them.
  virtual std::vector<float> constants() const { return {}; }
  // Of a block; a multiple of 32 up to 256.
  virtual int threads() const { return 256; }
  // It may depend on the counts of rows and sequences, but on nothing else of a step, which a graph may replay.
  virtual PortableLaunch launch(const OpCall& call, int sequences) const = 0;

  // For an op with a cache, on the host.
  float* cached(const OpHost& host, const SequenceSpan& span, int position) const {
    const size_t page = host.step->pages[span.page_table(kv_kind()) + position / kPageTokens];
    return host.state + (page * page_entries() + position % kPageTokens / entry_tokens()) * cached_columns();
  }
  void fill_cache(const OpCall& call, const OpHost& host) const {
    for (const SequenceSpan& span : host.step->sequences) {
      for (int i = 0; i < span.rows; ++i) {
        if ((span.first_position + i + 1) % entry_tokens() != 0) continue;
        std::copy_n(call.inputs.back().row<float>(span.first_row + i), cached_columns(),
                    cached(host, span, span.first_position + i));
      }
    }
  }

 protected:
  // A thread for each value of the output: block x is the row, and blocks y share its columns.
  std::array<int, 3> block_for_each_run(const OpCall& call) const {
    return {call.rows, ceil_div(call.output.columns, threads()), 1};
  }
};

struct OperandShape {
  int columns = 0;
  bool is_fp32 = false;  // or else of the activation type
  float spread = 2;      // of the random values that tests and `verify` give it, on each side of 0

  bool operator==(const OperandShape&) const = default;
};

// What selection knows of a portable op, and what a kernel loads.
struct OpProblem {
  std::shared_ptr<const PortableOp> op;
  std::vector<OperandShape> inputs;
  OperandShape output;
};

// A portable op that a back end has loaded.
class OpKernel {
 public:
  virtual ~OpKernel() = default;

  // Or pages, if it has a cache.
  virtual void allocate_state(int slots) = 0;
  virtual void apply(const OpCall& call) = 0;
};

// A folder of ops/.
struct OpFolder {
  std::string_view name;
  std::string_view kernel_source;
  // Odd shapes and each variant of the op, which the tests run on every back end.
  std::vector<OpProblem> (*examples)();
};
std::span<const OpFolder> op_folders();

}  // namespace nybble
