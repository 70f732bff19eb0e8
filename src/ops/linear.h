#pragma once

// A linear layer as the kernels see it: what selection asks about, what a kernel loads, and the loaded kernel.

#include <memory>
#include <optional>
#include <vector>

#include "base/thread_pool.h"
#include "formats/weights.h"
#include "ops/matrix.h"
#include "ops/routing.h"
#include "ops/tiles.h"

namespace nybble {

// x * weight / sqrt(mean(x^2) + epsilon)
struct RmsNorm {
  std::vector<float> weight;
  float epsilon = 0;

  bool operator==(const RmsNorm&) const = default;
};

// What becomes of y = x W^T + bias.
enum class Epilogue {
  kStore,       // output = y
  kGated,       // output = Gating(gate, up), where y is the two equal parts gate and up
  kAccumulate,  // output += y, into the fp32 residual stream
};

// gate * sigmoid(alpha * (gate + cubic * gate^3)) * (up + offset), with gate at most `limit` and up within it. By
// default, silu(gate) * up.
struct Gating {
  float alpha = 1;
  float limit = INFINITY;
  float offset = 0;
  float cubic = 0;

  // GELU's tanh form, since (1 + tanh(x)) / 2 is sigmoid(2x).
  static constexpr Gating gelu() { return {.alpha = 1.5957691216F, .cubic = 0.044715F}; }

  bool operator==(const Gating&) const = default;

  template <typename T>
  NYBBLE_SHARED T sigmoid_input(T gate) const {
    return alpha * (gate + cubic * gate * gate * gate);
  }
  // Both keep NaN.
  NYBBLE_SHARED float clamp_gate(float gate) const { return gate > limit ? limit : gate; }
  NYBBLE_SHARED float factor_of(float up) const { return (up < -limit ? -limit : clamp_gate(up)) + offset; }
};

// What selection needs to know of a linear layer.
struct LinearProblem {
  Scheme scheme;
  int outputs = 0;  // N, over all parts
  int inputs = 0;   // K
  Epilogue epilogue = Epilogue::kStore;
  Gating gating;

  bool operator==(const LinearProblem&) const = default;
  int output_columns() const { return epilogue == Epilogue::kGated ? outputs / 2 : outputs; }
};

inline constexpr int kBlockedPartRows = 16;

struct LinearPart {
  std::shared_ptr<const WeightSource> weights;
  std::vector<float> bias;  // may be empty
};

// Matrices of one scheme that read the same input and are stacked into one GEMM, such as q, k and v.
// Where blocks of rows share scales, each part starts on a multiple of kBlockedPartRows.
// The order of work: norm, input transform, activation rounding, GEMM, bias, epilogue.
struct LinearLayer {
  LinearProblem problem;
  std::vector<LinearPart> parts;
  std::optional<RmsNorm> norm;

  // Rows of the stacked matrix, which may span parts.
  void read_rows(Range rows, WeightPanel& panel) const;
  // Reads all rows, on the pool's threads, in panels that start at multiples of 64 rows.
  void for_each_panel(ThreadPool& pool, FunctionRef<void(int first_row, const WeightPanel&)> visit) const;
  // The stacked bias, with zeros for parts that have none.
  std::vector<float> bias() const;
  // Each row's WeightSource::outer_scale().
  std::vector<float> outer_scales() const;
  // The norm's weights times the prescale; empty if there is neither.
  std::vector<float> input_gains() const;
};

// What a kernel loads: one layer, or with a routing one for each expert. Their problems are the same but for what
// same_kind() allows. An expert with no parts belongs to another grouped GEMM, and the outputs of its pairs are left
// alone.
//
// A routed grouped GEMM writes a row for each pair. With a norm, or if it says so, it reads a row for each token, and
// otherwise for each pair.
struct GroupedLinear {
  std::vector<LinearLayer> members;  // without their norm
  std::optional<RmsNorm> norm;
  std::optional<Routing> routing;
  bool reads_tokens = false;

  static GroupedLinear of(LinearLayer layer);

  std::vector<int> present() const;
  // Whether one prepared input serves all members: their rotations, orders and stored scales may differ.
  bool has_one_scheme() const;
  const LinearProblem& problem() const { return members[present().front()].problem; }
  LinearLayer member(int index) const { return {members[index].problem, members[index].parts, norm}; }
  int pairs_a_token() const { return routing ? routing->places() : 1; }
  int pairs_an_input() const { return norm || reads_tokens ? pairs_a_token() : 1; }
};

struct Neighbours;

// A linear layer that a kernel has loaded into its own layout.
class Linear {
 public:
  virtual ~Linear() = default;

  // `input` is fp32 if the layer has a norm, and otherwise of the back end's activation type. `output` is either.
  virtual void apply(const Matrix& input, const Matrix& output, int tokens) = 0;
  // The same, as one of the calls of a step.
  virtual void apply_among(const Neighbours& /*neighbours*/, const Matrix& input, const Matrix& output, int tokens) {
    apply(input, output, tokens);
  }

  // Writes the weight row of each token of the running step to the fp32 `output`, so that a tied head is also the
  // embedding table. Row 0 is that of `first_token`, and tokens with no row get zeros. For unquantized layers only.
  virtual void look_up(const Matrix& output, int first_token) = 0;

  // Empty where there is no choice.
  virtual std::vector<Tile> legal_tiles(int /*tokens*/) const { return {}; }

  TileChoices tiles{};
};

}  // namespace nybble
