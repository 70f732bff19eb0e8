#pragma once

// The selective state-space scan of Mamba-2, which is the recurrent layer of Nemotron-H and of Granite's hybrids. The
// inputs are [x | B | C], a time step for each head, and a gate z as wide as x. Head h uses the B and C of group
// h / (heads / groups).
//
// A head's state is a matrix S of [state_dim, head_dim]. With t = clamp(softplus(time step + time_bias)), a token does
//
//   S = exp(-rate * t) S + B (t x)^T
//   output = (S^T C + skip * x) * silu(z)
//
// S is rounded to fp32 after every token, so it does not matter where a sequence is cut into steps.

#include <cmath>

#include "ops/portable_op.h"

namespace nybble {

struct ScanShape {
  int heads = 0;
  int head_dim = 0;
  int groups = 0;
  int state_dim = 0;

  int channels() const { return heads * head_dim; }
  int input_columns() const { return channels() + 2 * groups * state_dim; }
};

struct SelectiveScanOp : PortableOp {
  // The portable kernel keeps S in registers.
  static constexpr int kMaxStateDim = 128;

  struct Head {
    float rate = 1;
    float time_bias = 0;
    float skip = 0;
  };
  struct TimeLimits {
    float least = 0;
    float most = INFINITY;
  };

  SelectiveScanOp(const ScanShape& own_shape, std::vector<Head> own_heads, TimeLimits own_limits)
      : shape(own_shape), heads(std::move(own_heads)), limits(own_limits) {}

  std::string_view name() const override { return "selective_scan"; }
  std::string describe() const override;
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;
  int64_t state_floats() const override { return int64_t{shape.state_dim} * shape.channels(); }
  // The three numbers of each head in turn.
  std::vector<float> constants() const override;
  int threads() const override { return 128; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  double time_step(int head, float input) const;

  ScanShape shape;
  std::vector<Head> heads;
  TimeLimits limits;
};

}  // namespace nybble
