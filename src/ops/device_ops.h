#pragma once

// The ops that each back end implements itself, beside those of gemm.h: attention over paged KV, routing, sampling, and
// what moves values between ranks or devices. compile/ adds the last three.

#include <string>

#include "ops/attention.h"
#include "ops/op.h"
#include "ops/routing.h"

namespace nybble {

// From [q | k | v] to the heads' outputs, both of the activation type. The input may be overwritten.
struct AttentionOp : Op {
  explicit AttentionOp(AttentionLayer own) : layer(std::move(own)) {}

  std::string_view name() const override { return "attention"; }
  bool mixes_rows() const override { return true; }
  std::shared_ptr<const Op> shard(const OpShard& shard) const override {
    auto own = std::make_shared<AttentionOp>(*this);
    own->layer.problem.heads = shard.units.size();
    own->layer.problem.kv_heads = shard.groups.size();
    if (!layer.sinks.empty())
      own->layer.sinks.assign(layer.sinks.begin() + shard.units.begin, layer.sinks.begin() + shard.units.end);
    return own;
  }

  AttentionLayer layer;
  // The module of an earlier node with the same layer and the same keys and values, whose kernel and cache run it too.
  std::string shares_with;
};

// Puts one of the encoders' outputs into the fp32 rows that Step::media names, and does nothing in other steps. The
// first replaces them. Any other is added, and needs an input as wide as the output to pass through.
struct MediaOp : Op {
  explicit MediaOp(int own_output) : output(own_output) {}
  std::string_view name() const override { return "media"; }
  bool accumulates() const override { return true; }
  bool mixes_rows() const override { return true; }

  int output;
};

// From fp32 logits to routes. A back end holds one set of routes, so their readers must come before the next RouteOp.
struct RouteOp : Op {
  explicit RouteOp(Routing own) : routing(std::move(own)) {}
  std::string_view name() const override { return "route"; }

  Routing routing;
};

// From a row for each pair, and routes: adds each token's weighted rows to its fp32 output.
struct CombineOp : Op {
  std::string_view name() const override { return "combine"; }
  bool accumulates() const override { return true; }
};

// Draws a token from each row of its output, which holds logits, after applying biases, penalties and masks in place.
struct SampleOp : Op {
  std::string_view name() const override { return "sample"; }
  bool accumulates() const override { return true; }
  bool mixes_rows() const override { return true; }
};

// Leaves every rank with the sum of their fp32 outputs.
struct AllReduceOp : Op {
  std::string_view name() const override { return "all_reduce"; }
  bool accumulates() const override { return true; }
  bool is_collective() const override { return true; }
};

// Its output has a plane for each rank. Each has written its own, and gets all the others.
struct AllGatherOp : Op {
  std::string_view name() const override { return "all_gather"; }
  bool accumulates() const override { return true; }
  bool is_collective() const override { return true; }
};

// Copies a whole value between a GPU and its host.
struct TransferOp : Op {
  std::string_view name() const override { return "transfer"; }
};

}  // namespace nybble
