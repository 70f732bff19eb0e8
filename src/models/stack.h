#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "models/block.h"
#include "models/slots.h"

namespace nybble {

// A matrix whose rows the ranks share out, and whose whole result they all get.
struct SplitMatrix {
  const LinearSlot* slot = nullptr;  // null where the share is empty
  Range rows;

  void look_up(Backend& backend, const Matrix& output, int tokens) const;
  void apply(Backend& backend, const Matrix& input, const Matrix& output, int tokens) const;
};

class Stack;

// How a drafter starts from two inputs: a token, and the hidden state before it. That state comes from the main stack
// in Pass::kFollow, and from the drafter's own last pass after that. The two are normed and joined in
// Workspace::kJoined.
struct Conditioning {
  const Stack* main = nullptr;
  std::vector<const NormSlot*> feature_norms;  // if any, for equal runs of the main stack's features
  std::optional<SplitMatrix> reduction;        // of the features to one state
  const NormSlot* token_norm = nullptr;
  const NormSlot* state_norm = nullptr;
  bool norms_residual = false;            // the residual stream starts as the normed state, not the plain one
  std::optional<SplitMatrix> merger;      // or as this product of both inputs
  const NormSlot* output_norm = nullptr;  // if any, for the state that it hands itself
};

// A pre-norm decoder, from tokens to sampled tokens. The last block must treat each row alone, since it may see only
// the rows that are sampled.
class Stack {
 public:
  int hidden_size = 0;
  int vocabulary = 0;
  SplitMatrix embedding;
  std::vector<std::unique_ptr<Block>> blocks;
  SplitMatrix head;
  // Counts of blocks after which the residual stream is kept, side by side, as a drafter's features.
  std::vector<int> taps;
  std::optional<Conditioning> conditioning;
  std::vector<int32_t> token_of_logit;  // empty if they are the same

  int feature_columns() const { return static_cast<int>(taps.size()) * hidden_size; }
  uint64_t activation_bytes(int rows, int outputs, Element activation_type) const;
  void allocate_activations(Backend& backend, int rows, int outputs);

  void forward(Backend& backend, const Workspace& workspace, const Step& step) const;
  const Matrix& logits() const { return logits_; }

 private:
  void read_features(Backend& backend, const Workspace& workspace, int rows) const;
  void join_inputs(Backend& backend, const Workspace& workspace, const Step& step) const;
  void tap(Backend& backend, size_t blocks_done, int rows) const;

  Matrix residual_;
  Matrix sampled_residual_;
  Matrix logits_;
  Matrix features_;
  Matrix state_;
};

}  // namespace nybble
