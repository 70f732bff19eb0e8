// The host's side of the kernels for sparse attention: MLA and GQA over chosen entries, the indexer, and norms of
// heads.

#include <algorithm>

#include "backends/cuda/context.h"
#include "backends/cuda/op_rows.h"
#include "backends/cuda/sparse_launches.h"
#include "ops/gated_pool/gated_pool.h"
#include "ops/grouped_rms_norm/grouped_rms_norm.h"
#include "ops/indexer/indexer.h"
#include "ops/op_chain.h"
#include "ops/rms_norm/rms_norm.h"
#include "ops/rotary/rotary.h"
#include "ops/sparse_gqa/sparse_gqa.h"
#include "ops/sparse_mla/sparse_mla.h"

namespace nybble::cuda {
namespace {

// Has the pages of an op with a cache, and the constants that its kernel points to.
class PagedKernel : public OpKernel {
 public:
  PagedKernel(Context& context, const OpProblem& problem) : context_(context), op_(problem.op) {}

  void allocate_state(int pages) final { pages_ = DeviceBuffer(pages * op_->state_bytes(Element::kBF16)); }

 protected:
  Context& context() const { return context_; }

  const float* keep(const std::vector<float>& values) {
    return constants_.emplace_back(copy_to_device(values, context_.queue.stream)).as<float>();
  }
  TurnArgs keep(const RotaryOp& rotary) {
    return {keep(rotary.rope.frequencies), rotary.pairs(), rotary.first_channel / 2, rotary.earlier,
            rotary.rope.factor};
  }

  // One sequence may read pages that another writes in the same step, so several take a launch that fills them first.
  CacheArgs open_cache(const OpCall& call) const {
    const DeviceStep& step = context_.step;
    CacheArgs cache = {.rows = pages_.as<uint16_t>(),
                       .kv_kind = op_->kv_kind(),
                       .entry_tokens = op_->entry_tokens(),
                       .page_entries = op_->page_entries(),
                       .fresh = call.inputs.back(),
                       .sequences = step.sequences,
                       .sequence_of_row = step.sequence_of_row,
                       .pages = step.pages};
    if (op_->cached_columns() == 0 || context_.spans.size() == 1) return cache;
    check(launch_fill_cache(context_.queue, cache, call.rows));
    cache.is_filled = true;
    return cache;
  }

 private:
  Context& context_;
  std::shared_ptr<const PortableOp> op_;
  DeviceBuffer pages_;
  std::vector<DeviceBuffer> constants_;
};

class SparseMlaKernel : public PagedKernel {
 public:
  SparseMlaKernel(Context& context, const OpProblem& problem)
      : PagedKernel(context, problem), op_(op_of<SparseMlaOp>(problem)) {
    args_ = {.heads = problem.inputs[0].columns / op_.head_dim,
             .score_scale = op_.score_scale,
             .window = op_.window,
             .sinks = keep(op_.sinks)};
    if (links_of(problem).size() > 1) args_.turn = keep(op_of<RotaryOp>(problem, 1));
  }

  void apply(const OpCall& call) override {
    args_.cache = open_cache(call);
    args_.queries = call.inputs[0];
    if (op_.is_listed) args_.listed = call.inputs[1];
    if (op_.continues) args_.so_far = call.inputs[op_.is_listed ? 2 : 1];
    args_.output = call.output;
    check(launch_sparse_mla(context().queue, args_, call.rows));
  }

 private:
  const SparseMlaOp& op_;
  SparseMlaArgs args_;
};

class SparseGqaKernel : public PagedKernel {
 public:
  SparseGqaKernel(Context& context, const OpProblem& problem)
      : PagedKernel(context, problem), op_(op_of<SparseGqaOp>(problem)) {}

  void apply(const OpCall& call) override {
    check(launch_sparse_gqa(context().queue,
                            {.cache = open_cache(call),
                             .heads = call.output.columns / op_.head_dim,
                             .kv_heads = op_.kv_heads,
                             .score_scale = op_.score_scale,
                             .queries = call.inputs[0],
                             .listed = call.inputs[1],
                             .output = call.output},
                            call.rows));
  }

 private:
  const SparseGqaOp& op_;
};

// The scratch holds the scores of one whole context at least. Rows take turns where theirs are more than that.
class IndexerKernel : public PagedKernel {
 public:
  IndexerKernel(Context& context, const OpProblem& problem)
      : PagedKernel(context, problem), op_(op_of<IndexerOp>(problem)) {
    constexpr size_t kScoresOfRow = 4096;
    const size_t longest = stride_for(context.options.limits.context);
    room_ = std::max(longest, std::min(longest, kScoresOfRow) * context.options.limits.rows);
    context.block_keys.reserve(sizeof(uint32_t) * room_);
  }

  void apply(const OpCall& call) override {
    const int tokens = most_tokens();
    IndexerArgs args = {.cache = open_cache(call),
                        .columns_each = op_.columns_each(),
                        .queries = call.inputs[0],
                        .weights = call.inputs[1],
                        .output = call.output,
                        .scores = context().block_keys.as<uint32_t>(),
                        .scores_stride = stride_for(tokens)};
    const int batch = static_cast<int>(std::min<size_t>(call.rows, room_ / args.scores_stride));
    for (; args.first_row < call.rows; args.first_row += batch) {
      args.rows = std::min(batch, call.rows - args.first_row);
      if (tokens / op_.group > call.output.columns / args.columns_each)
        check(launch_index_scores(context().queue, args));
      check(launch_index_choice(context().queue, args));
    }
  }

 private:
  int stride_for(int tokens) const { return round_up(tokens / op_.group + 1, 4); }

  // A graph is replayed for any lengths.
  int most_tokens() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(context().queue.stream, &status));
    if (status != cudaStreamCaptureStatusNone) return context().options.limits.context;
    return std::ranges::max(context().spans, {}, &SequenceSpan::context).context();
  }

  const IndexerOp& op_;
  size_t room_ = 0;  // in scores
};

class HeadNormKernel : public PagedKernel {
 public:
  HeadNormKernel(Context& context, const OpProblem& problem) : PagedKernel(context, problem) {
    const int links = static_cast<int>(links_of(problem).size());
    if (links == 1) {
      const auto& norm = op_of<GroupedRmsNormOp>(problem);
      args_ = {.size = norm.groups.front().columns,
               .weights = keep(norm.weights),
               .has_own_weights = true,
               .epsilon = norm.epsilon};
      return;
    }
    const auto& norm = op_of<RmsNormOp>(problem, links - 2);
    args_ = {.size = norm.size(), .weights = keep(norm.norm.weight), .epsilon = norm.norm.epsilon};
    if (problem.inputs.size() == 1) args_.turn = keep(op_of<RotaryOp>(problem, links - 1));
    if (links == 2) return;
    const auto& pool = op_of<GatedPoolOp>(problem);
    args_.group = pool.group;
    args_.overlaps = pool.overlaps;
    args_.biases = keep(pool.biases);
  }

  void apply(const OpCall& call) override {
    args_.cache = open_cache({call.inputs.first(1), call.output, call.rows});
    if (call.inputs.size() > 1) args_.gates = call.inputs[1];
    args_.output = call.output;
    check((args_.group > 0 ? launch_pooled_norm : launch_head_norm)(context().queue, args_, call.rows));
  }

 private:
  HeadNormArgs args_;
};

}  // namespace

std::unique_ptr<OpKernel> load_sparse_mla(Backend& backend, const OpProblem& problem) {
  return std::make_unique<SparseMlaKernel>(context_for_loading(backend), problem);
}

std::unique_ptr<OpKernel> load_sparse_gqa(Backend& backend, const OpProblem& problem) {
  return std::make_unique<SparseGqaKernel>(context_for_loading(backend), problem);
}

std::unique_ptr<OpKernel> load_indexer(Backend& backend, const OpProblem& problem) {
  return std::make_unique<IndexerKernel>(context_for_loading(backend), problem);
}

std::unique_ptr<OpKernel> load_head_norm(Backend& backend, const OpProblem& problem) {
  return std::make_unique<HeadNormKernel>(context_for_loading(backend), problem);
}

}  // namespace nybble::cuda
