#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "ops/selection.h"

namespace nybble {

// A model is described first, from the checkpoint's headers. Kernels are then selected for its slots, and loaded.
struct LinearSlot {
  // kFolded is what latent attention makes of a layer of the checkpoint.
  enum class Role { kBlock, kExperts, kRouter, kFolded, kHead, kEmbedding };

  std::vector<std::string> modules;  // one for each part of the first member
  LinearBank bank;
  Role role = Role::kBlock;
  std::string origin;  // of a folded layer
  Selection selection;
  std::unique_ptr<Linear> kernel;
};

struct AttentionSlot {
  std::string module;
  AttentionLayer layer;
  Selection selection;
  std::unique_ptr<Attention> kernel;
};

struct RouterSlot {
  std::string module;
  Routing routing;
  std::unique_ptr<Router> kernel;
};

// Matrices that the blocks use in turn. kWide is fp32, and the others are of the activation type.
class Workspace {
 public:
  enum Use { kProjected, kMixed, kSpare, kWide, kUses };

  void reserve(Use use, int columns, int rows_a_token = 1);
  uint64_t bytes_a_token(Element activation_type) const;
  void allocate(Backend& backend, int tokens);
  Matrix matrix(Use use, int columns) const;

 private:
  std::array<int, kUses> values_a_token_ = {1, 1, 1, 1};
  std::array<Matrix, kUses> matrices_;
};

// Reads the residual stream and adds to it.
class Block {
 public:
  virtual ~Block() = default;
  virtual void apply(Backend& backend, const Workspace& workspace, const Matrix& residual, int rows) const = 0;
};

// A pre-norm decoder. The last block must treat each row alone, since it only sees the rows that are sampled.
class Model {
 public:
  std::string architecture;
  int layers = 0;
  int hidden_size = 0;
  int vocabulary = 0;
  int max_context = 0;

  // Deques, so that blocks can point into them.
  std::deque<LinearSlot> linears;
  std::deque<AttentionSlot> attentions;
  std::deque<RouterSlot> routers;
  std::vector<int> kv_windows;  // one a kind of KV; 0 keeps every token
  Workspace workspace;

  LinearSlot* embedding = nullptr;  // the head, if the two are tied
  std::vector<std::unique_ptr<Block>> blocks;
  LinearSlot* head = nullptr;

  bool has_experts() const { return std::ranges::count(linears, LinearSlot::Role::kExperts, &LinearSlot::role) > 0; }
  // The index of the kind of KV with this window, which is added if it is new.
  int kv_kind(int window);

  uint64_t activation_bytes(const StepLimits& limits, Element activation_type) const;
  void allocate_activations(Backend& backend, const StepLimits& limits);

  // The ops of one step, from tokens to sampled tokens.
  void forward(Backend& backend, int rows, int outputs) const;
  const Matrix& logits() const { return logits_; }

 private:
  Matrix residual_;
  Matrix sampled_residual_;
  Matrix logits_;
};

}  // namespace nybble
