#pragma once

// The ops that multiply by a checkpoint's matrices. They have no portable kernel, since their weights are packed: each
// back end has rows for them in the kernel table, which load a GroupedLinear.

#include <optional>
#include <string>
#include <vector>

#include "ops/linear.h"
#include "ops/op.h"

namespace nybble {

// Where a Part lies in its module's stored matrix, so that an adapter's can be cut alike.
struct PartOrigin {
  int outputs = 0;  // of the whole module; 0 if the part is no plain view of one
  int inputs = 0;
  int first_row = 0;
  std::vector<int> rows;  // in place of that, once they are selected
  int first_column = 0;
  float factor = 1;

  int row(int index) const { return rows.empty() ? first_row + index : rows[index]; }
};

// A linear layer of the checkpoint, or some of its rows.
struct Part {
  std::string module;
  Scheme scheme;
  LinearPart values;
  PartOrigin origin;

  int outputs() const { return values.weights->rows(); }
  int inputs() const { return values.weights->columns(); }
  // Only these rows, in this order.
  Part select(const std::vector<int>& rows) const;
  Part with_rows(Range rows) const;
  // A part for each size, where the rows are a run of each size in turn, again and again.
  std::vector<Part> deinterleave(const std::vector<int>& sizes) const;
  // With its weights multiplied, exactly. It must have no bias.
  Part times(float factor) const;
  // A term of the GEMM, cut where cut_unit() allows. The one that starts at 0 keeps the bias.
  Part with_columns(Range columns) const;
};

// Every cut between ranks falls on a multiple of this, which aligns it and keeps the CPU's own blocks of rounded inputs
// whole.
inline constexpr int kLeastUnit = 32;

// The runs of a layer's inputs that stay together, so that each is transformed and rounded as on one rank. Nothing if
// that takes the whole row: for a scale a token, a reordering, or one rotation over all.
std::optional<int> cut_unit(const Part& part);

// kFolded is what MLA makes of a layer of the checkpoint.
enum class GemmRole { kBlock, kExperts, kRouter, kFolded, kHead, kEmbedding };

// Linear layers that read the same input and write side by side. The input is of the activation type.
//
// With a routing it is a grouped GEMM: it has a member for each expert, takes routes as its second input, and writes a
// row for each pair of a token and an expert.
struct GemmOp : Op {
  explicit GemmOp(std::vector<Part> parts, GemmRole own_role = GemmRole::kBlock) : role(own_role) {
    members.push_back(std::move(parts));
  }
  GemmOp(std::vector<std::vector<Part>> experts, Routing own_routing)
      : members(std::move(experts)), routing(std::move(own_routing)), role(GemmRole::kExperts) {}

  std::string_view name() const override { return "gemm"; }
  // Column-parallel for a sharded output, and row-parallel for a sharded input.
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;

  std::vector<std::vector<Part>> members;  // with no parts for another rank's expert
  std::optional<Routing> routing;
  GemmRole role;
  std::string origin;           // of a folded layer
  bool splits_outputs = false;  // each rank makes some columns of an output that all need whole, and they are gathered
  const Op* table = nullptr;    // the embedding that is tied to it, as a name
};

// A GEMM for each head, on that head's run of the input and of the output. Both values must be dense, and have one more
// run than there are heads, so that they can be taken as rows of heads: the grouped GEMM's kernels run it.
struct BatchedGemmOp : Op {
  std::string_view name() const override { return "batched_gemm"; }
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;

  std::vector<Part> heads;
  int first_input = 0;  // of each run; the columns before it are not read
  std::string origin;
};

// The row of a table for each token of the step, in fp32. A rank that lacks a token's row writes zeros.
struct EmbeddingOp : Op {
  std::string_view name() const override { return "embedding"; }
  bool mixes_rows() const override { return true; }

  std::optional<Part> own;  // absent if the table is the weights of the GEMM that names it
  int vocabulary = 0;
  int first_token = 0;        // of this rank's rows
  const Op* table = nullptr;  // the op that this is a shard of
};

}  // namespace nybble
