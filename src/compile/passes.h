#pragma once

// The passes from a Program to what one rank runs, in their order. Each is a pure function of the program and of a few
// numbers: none needs a device or reads a weight. Model's constructor calls them.

#include <functional>

#include "compile/slots.h"
#include "ops/neighbours.h"
#include "ops/program.h"
#include "ops/ranks.h"

namespace nybble {

// The room for LoRA adapters.
struct LoraOptions {
  int slots = 0;  // adapters that a step may use; 0 without --enable-lora
  int rank = 16;
  std::vector<std::string> modules;  // the last parts of the names of those that take one; all if empty
};

// Which part of a model this process holds, and where.
struct Placement {
  Rank rank;
  bool whole_experts = false;  // ranks share out the experts, and not the width of each
  uint64_t offload_bytes = 0;  // layers give their experts to the host until so much has gone
  bool is_alone = false;       // it is timed without the other ranks, whose terms count as zeros
  bool folds_shared_experts = false;
  bool is_on_gpu = false;
  LoraOptions lora;
};

// Moves each GatherRowsOp up past the ops that treat every row alone, so that the last MLP sees only sampled rows.
void gather_early(Program& program);

// Cuts the ops and values to one rank's part. A GEMM that sums over a sharded axis leaves a partial sum, which gets its
// all-reduce when something next reads it. All ranks get the same collectives.
void shard(Program& program, const Placement& placement);

// Whether the kernel that will be selected for an attention layer has MLA's expanded form too.
using ExpansionTest = std::function<bool(const AttentionProblem&, const MlaHead&)>;
// Drops each ExpandedMlaOp that fails the test, or all if there is none.
void choose_mla_forms(Program& program, const ExpansionTest& is_offered);

// Makes each shared expert that has the shape and the scheme of the routed ones their last member. That changes the
// order of sums, and only CUDA's router takes it.
void fold_shared_experts(Program& program);

// Where a sum starts from zero, its first term is copied in place of both the clear and the add.
void drop_clears(Program& program);

// Drops the nodes that neither logits nor a collective depend on.
void drop_unused(Program& program);

// What a row of the table of linear kernels claims: a GEMM of one scheme, any norm before it, and any gate or add
// after.
struct FusedGemmOp : Op {
  std::string_view name() const override { return "fused_gemm"; }
  bool accumulates() const override { return adds; }

  std::shared_ptr<LinearSlot> slot;
  bool adds = false;
  const Op* table = nullptr;  // as in GemmOp
};
// Replaces every GemmOp and BatchedGemmOp by those.
void fuse(Program& program);

// Whether a tuned kernel takes an OpChain.
using ChainTest = std::function<bool(const OpProblem&)>;
// Replaces the runs of portable ops that pass the test by their chains. With no test it does nothing.
void fuse_chains(Program& program, const ChainTest& is_claimed);
// Of a node whose op is portable.
OpProblem problem_of(const Node& node, const std::vector<Value>& values);

// Moves the experts of the first layers to the host, and from a GPU the look-up of n-grams too, and adds the
// transfers. Returns the bytes of those experts, as stored.
uint64_t offload(Program& program, const Placement& placement);

// Values that are never alive together share a buffer.
struct BufferLayout {
  struct Buffer {
    ValueType type = ValueType::kActivation;
    bool of_outputs = false;
    bool on_host = false;
    int row_size = 0;  // in elements, for each token or output
  };

  std::vector<Buffer> buffers;
  std::vector<int> buffer_of_value;  // -1 for one that has no memory
};
BufferLayout lay_out_buffers(const Program& program);
// Between the rows of a value, in elements.
int stride_of(const Value& value);

// One for each node. Only those of GEMMs say anything.
std::vector<Neighbours> find_neighbours(const Program& program, const BufferLayout& layout);

}  // namespace nybble
