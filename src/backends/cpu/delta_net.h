#pragma once

// The CPU's kernel for a gated delta net's chain of ops, and the layout of its state, for the table and the back end.

#include "backends/cpu/kernels.h"
#include "ops/delta_net.h"

namespace nybble::cpu {

// The state of one value head: its matrix in strips of columns, each [key_dim, kStrip], and then the window of the
// convolution, each row of which is a token's [q | k | v]. All three are padded with zeros to whole strips.
struct DeltaLayout {
  static constexpr int kStrip = 32;

  explicit DeltaLayout(const DeltaNet& net)
      : keys(round_up(net.rule.heads.key_dim, kStrip)),
        values(round_up(net.rule.heads.value_dim, kStrip)),
        channels(2 * keys + values),
        matrix_floats(net.rule.heads.key_dim * values),
        head_floats(matrix_floats + (net.conv.taps - 1) * channels),
        slot_floats(int64_t{head_floats} * net.rule.heads.value_heads) {}

  int keys;
  int values;
  int channels;
  int matrix_floats;
  int head_floats;
  int64_t slot_floats;
};

std::unique_ptr<OpKernel> load_delta_net(const Context& context, const OpProblem& problem);

}  // namespace nybble::cpu
