#pragma once

// The look-up in Qwen3.8-Flash-Next's n-gram tables. They are larger than a GPU and stay in the checkpoint's mapped
// files, so this op has no portable kernel, and beside a GPU compile/ places it on the host.

#include <functional>

#include "ops/portable_op.h"

namespace nybble {

// A row of the table for each head, side by side. A head hashes the token and those just before it: the first heads
// two tokens, the next as many three, and so on. It has no input.
//
// Its state is the tokens before, the latest first. Those before the start, or before an end of text, are that end.
struct NgramLookUpOp : PortableOp {
  static constexpr int kMaxTokens = 8;

  std::string_view name() const override { return "ngram_look_up"; }
  std::string describe() const override;
  int64_t state_floats() const override { return std::ssize(multipliers) - 1; }
  void reference(const OpCall& call, const OpHost& host) const override;
  bool has_gpu_kernel() const override { return false; }
  PortableLaunch launch(const OpCall& /*call*/, int /*sequences*/) const override { return {}; }

  std::vector<int64_t> multipliers;  // of the token, and of each before it
  std::vector<int64_t> sizes;        // of each head's run of the table
  std::vector<int64_t> offsets;
  int end_of_text = 0;
  std::function<void(int64_t row, std::span<float> values)> read_row;  // from any thread
};

}  // namespace nybble
