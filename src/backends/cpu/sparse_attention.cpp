// The indexer, and MLA and GQA over the keys that it chooses, over fp32 caches.
//
// All heads of a row meet the same keys, so heads lie in the lanes and a key's channels are broadcast: the queries are
// first turned to [channel][head]. A register tile is two vectors of heads by a few keys, or by a few channels of the
// output. Its multiply-adds bound both kernels. Each row is worked out alone, so neither threads nor chunks change a
// bit.

#include <algorithm>
#include <utility>

#include "backends/cpu/op_kernels.h"
#include "ops/indexer/indexer.h"
#include "ops/routing.h"
#include "ops/sparse_gqa/sparse_gqa.h"
#include "ops/sparse_mla/sparse_mla.h"

#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/sparse_attention.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr int kHeads = 2 * kLanes;  // of a group
constexpr int kTile = kRegisters / 4;
constexpr int kBlockKeys = 32;
constexpr float kNoScore = -1e30F;

using RegisterTile = Floats[kTile][2];

// Adds the rows of `heads`, which is [count][kHeads], each times factor(index, row of the tile).
HWY_INLINE void multiply_add(RegisterTile& sums, int count, const float* heads, const auto& factor) {
  for (int i = 0; i < count; ++i) {
    const Floats low = hn::LoadU(kF32, heads + i * kHeads);
    const Floats high = hn::LoadU(kF32, heads + i * kHeads + kLanes);
    NYBBLE_UNROLL
    for (int row = 0; row < kTile; ++row) {
      const Floats own = hn::Set(kF32, factor(i, row));
      sums[row][0] = hn::MulAdd(own, low, sums[row][0]);
      sums[row][1] = hn::MulAdd(own, high, sums[row][1]);
    }
  }
}

// Up to kHeads rows of `stride` become [channel][kHeads], with zeros for missing heads.
void turn(const float* rows, int stride, int heads, int channels, float* turned) {
  for (int head = 0; head < kHeads; ++head) {
    for (int i = 0; i < channels; ++i) turned[i * kHeads + head] = head < heads ? rows[head * stride + i] : 0;
  }
}

// Fills `scores`, which is [kBlockKeys][kHeads]. Up to a whole tile, the keys past `count` must be valid too.
void score_block(const std::array<const float*, kBlockKeys>& keys, int count, const float* queries, int channels,
                 float* scores) {
  for (int first = 0; first < count; first += kTile) {
    RegisterTile sums;
    NYBBLE_UNROLL
    for (auto& row : sums) row[0] = row[1] = hn::Zero(kF32);
    multiply_add(sums, channels, queries, [&](int channel, int key) { return keys[first + key][channel]; });
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kTile; ++i) hn::StoreU(sums[i / 2][i % 2], kF32, scores + first * kHeads + i * kLanes);
  }
}

class IndexerKernel final : public StatefulKernel<IndexerOp> {
 public:
  IndexerKernel(const Context& own, const OpProblem& problem)
      : StatefulKernel(own, problem), max_entries_(own.backend.options().limits.context / op().group) {
    own.workspace.reserve(2 * sizeof(uint32_t) * own.backend.pool().size() * max_entries_,
                          sizeof(float) * (op().dim + 1 + kBlockKeys) * kHeads);
  }

  // As many rows at a time as there are threads: first their scores, which the threads share, and then their choices.
  void apply(const OpCall& call) override {
    const OpHost own = host();
    op().fill_cache(call, own);
    const int wanted = call.output.columns / op().columns_each();
    for (const SequenceSpan& span : own.step->sequences) {
      for (int first = 0; first < span.rows; first += own.pool.size()) {
        const int rows = std::min(own.pool.size(), span.rows - first);
        const auto entries_of = [&](int index) { return (span.first_position + first + index + 1) / op().group; };
        const int runs = ceil_div(entries_of(rows - 1), kRunEntries);
        own.pool.run(rows * runs, [&](int task, int worker) HWY_ATTR {
          const int index = task / runs;
          const Range entries = {task % runs * kRunEntries,
                                 std::min(entries_of(index), (task % runs + 1) * kRunEntries)};
          if (entries_of(index) > wanted)
            score(call, span, span.first_row + first + index, entries, scores_of(index), worker);
        });
        own.pool.run(rows, [&](int index, int) {
          const std::span<uint32_t> scores(scores_of(index), entries_of(index));
          op().list_best(scores, {scores.data() + max_entries_, scores.size()}, span.first_position + first + index + 1,
                         {call.output.row<float>(span.first_row + first + index), size_t{1} * call.output.columns});
        });
      }
    }
  }

 private:
  static constexpr int kRunEntries = 1024;

  uint32_t* scores_of(int index) const {
    return context().workspace.shared<uint32_t>() + size_t{2} * index * max_entries_;
  }

  void score(const OpCall& call, const SequenceSpan& span, int row, Range entries, uint32_t* keys_of_scores,
             int worker) const {
    const OpHost own = host();
    const int dim = op().dim;
    const int heads = call.inputs[1].columns;
    float* const queries = context().workspace.of_worker(worker);
    float* const weights = queries + dim * kHeads;
    float* const products = weights + kHeads;
    std::array<float, kRunEntries> sums{};
    for (int head = 0; head < heads; head += kHeads) {
      turn(call.inputs[0].row<float>(row) + head * dim, dim, heads - head, dim, queries);
      turn(call.inputs[1].row<float>(row) + head, 1, heads - head, 1, weights);
      for (int first = entries.begin; first < entries.end; first += kBlockKeys) {
        const int count = std::min(kBlockKeys, entries.end - first);
        std::array<const float*, kBlockKeys> keys{};
        for (int i = 0; i < kBlockKeys; ++i)
          keys[i] = op().cached(own, span, (first + std::min(i, count - 1) + 1) * op().group - 1);
        score_block(keys, count, queries, dim, products);
        for (int i = 0; i < count; ++i) {
          Floats sum = hn::Zero(kF32);
          for (int at = 0; at < kHeads; at += kLanes) {
            const Floats product = hn::LoadU(kF32, products + i * kHeads + at);
            sum = hn::MulAdd(hn::IfThenZeroElse(hn::Lt(product, hn::Zero(kF32)), product),
                             hn::LoadU(kF32, weights + at), sum);
          }
          sums[first - entries.begin + i] += sum_of(sum);
        }
      }
    }
    for (int entry = entries.begin; entry < entries.end; ++entry)
      keys_of_scores[entry] = choice_key(sums[entry - entries.begin]);
  }

  int max_entries_;
};

// The running softmax of one group of heads of a row. It takes keys one at a time, and attends to them in blocks.
class HeadGroup {
 public:
  static size_t floats(int channels) { return size_t{1} * (2 * channels + kBlockKeys + 2) * kHeads; }

  // It starts with no terms. A key's value starts `values_at` floats after it.
  HeadGroup(float* memory, const Step& step, const Matrix& queries, int row, Range heads, int channels, float scale,
            int values_at = 0)
      : span(*std::prev(std::ranges::upper_bound(step.sequences, row, {}, &SequenceSpan::first_row))),
        position(span.first_position + row - span.first_row),
        row_(row),
        heads_(heads),
        channels_(channels),
        scale_(scale),
        values_at_(values_at),
        queries_(memory),
        sums_(queries_ + channels * kHeads),
        highest_(sums_ + channels * kHeads),
        totals_(highest_ + kHeads),
        weights_(totals_ + kHeads) {
    turn(queries.row<float>(row) + heads.begin * channels, channels, heads.size(), channels, queries_);
    std::fill_n(sums_, channels * kHeads, 0.0F);
    std::fill_n(highest_, kHeads, kNoScore);
    std::fill_n(totals_, kHeads, 0.0F);
  }

  // A sink, or an unfinished output, is a first term of weight 1.
  void start_from(const std::vector<float>& sinks) {
    std::copy_n(&sinks[heads_.begin], heads_.size(), highest_);
    std::fill_n(totals_, kHeads, 1.0F);
  }
  void start_from(const Matrix& unfinished) {
    const int stride = channels_ + 1;  // the last column lands in highest_
    turn(unfinished.row<float>(row_) + heads_.begin * stride, stride, heads_.size(), stride, sums_);
    std::fill_n(totals_, kHeads, 1.0F);
  }

  void add(const float* key) {
    keys_[count_++] = key;
    if (count_ == kBlockKeys) attend();
  }

  void finish(const Matrix& output, bool is_unfinished = false) {
    if (count_ > 0) attend();
    for (int head = 0; head < heads_.size(); ++head) {
      float* own = output.row<float>(row_) + (heads_.begin + head) * (channels_ + (is_unfinished ? 1 : 0));
      const float inverse = totals_[head] == 0 ? 0 : 1 / totals_[head];
      for (int i = 0; i < channels_; ++i) own[i] = sums_[i * kHeads + head] * inverse;
      if (is_unfinished) own[channels_] = highest_[head] + std::log(totals_[head]);
    }
  }

  const SequenceSpan& span;
  int position;

 private:
  void attend() {
    const int count = std::exchange(count_, 0);
    std::fill(keys_.begin() + count, keys_.end(), keys_.front());
    score_block(keys_, count, queries_, channels_, weights_);
    Floats shrink[2];
    for (int half = 0; half < 2; ++half) shrink[half] = weigh(half * kLanes, count);
    for (int first = 0; first < channels_; first += kTile) {
      RegisterTile tile;
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kTile; ++i)
        tile[i / 2][i % 2] = hn::Mul(hn::LoadU(kF32, sums_ + first * kHeads + i * kLanes), shrink[i % 2]);
      multiply_add(tile, count, weights_,
                   [&](int key, int channel) { return keys_[key][values_at_ + first + channel]; });
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kTile; ++i) hn::StoreU(tile[i / 2][i % 2], kF32, sums_ + first * kHeads + i * kLanes);
    }
  }

  // Turns the scores of a vector of heads into weights, and returns the factor that the earlier sums now need.
  Floats weigh(int head, int count) const {
    const auto score = [&](int key) HWY_ATTR {
      return hn::Mul(hn::LoadU(kF32, weights_ + key * kHeads + head), hn::Set(kF32, scale_));
    };
    Floats top = hn::LoadU(kF32, highest_ + head);
    for (int key = 0; key < count; ++key) top = hn::Max(top, score(key));
    const Floats shrink = exp_nonpositive(hn::Sub(hn::LoadU(kF32, highest_ + head), top));
    Floats total = hn::Mul(hn::LoadU(kF32, totals_ + head), shrink);
    for (int key = 0; key < count; ++key) {
      const Floats weight = exp_nonpositive(hn::Sub(score(key), top));
      hn::StoreU(weight, kF32, weights_ + key * kHeads + head);
      total = hn::Add(total, weight);
    }
    hn::StoreU(top, kF32, highest_ + head);
    hn::StoreU(total, kF32, totals_ + head);
    return shrink;
  }

  int row_;
  Range heads_;
  int channels_;
  float scale_;
  int values_at_;
  float* queries_;
  float* sums_;
  float* highest_;
  float* totals_;
  float* weights_;
  std::array<const float*, kBlockKeys> keys_{};
  int count_ = 0;
};

class SparseMlaKernel final : public StatefulKernel<SparseMlaOp> {
 public:
  SparseMlaKernel(const Context& own, const OpProblem& problem) : StatefulKernel(own, problem) {
    own.workspace.reserve(0, sizeof(float) * HeadGroup::floats(op().head_dim));
  }

  void apply(const OpCall& call) override {
    const OpHost own = host();
    op().fill_cache(call, own);
    const int heads = call.inputs[0].columns / op().head_dim;
    const int groups = ceil_div(heads, kHeads);
    own.pool.run(call.rows * groups, [&](int task, int worker) HWY_ATTR {
      const int row = task / groups;
      const int first = task % groups * kHeads;
      HeadGroup group(context().workspace.of_worker(worker), *own.step, call.inputs[0], row,
                      {first, std::min(heads, first + kHeads)}, op().head_dim, op().score_scale);
      if (!op().sinks.empty()) group.start_from(op().sinks);
      if (op().continues) group.start_from(call.inputs[op().is_listed ? 2 : 1]);
      op().for_each_entry(call, row, group.position,
                          [&](int entry) { group.add(op().cached(own, group.span, (entry + 1) * op().group - 1)); });
      group.finish(call.output, op().is_unfinished);
    });
  }
};

class SparseGqaKernel final : public StatefulKernel<SparseGqaOp> {
 public:
  SparseGqaKernel(const Context& own, const OpProblem& problem) : StatefulKernel(own, problem) {
    own.workspace.reserve(0, sizeof(float) * HeadGroup::floats(op().head_dim));
  }

  void apply(const OpCall& call) override {
    const OpHost own = host();
    op().fill_cache(call, own);
    const int sharers = call.output.columns / op().head_dim / op().kv_heads;
    const int groups = ceil_div(sharers, kHeads);  // of one KV head
    own.pool.run(call.rows * op().kv_heads * groups, [&](int task, int worker) HWY_ATTR {
      const int kv_head = task / groups % op().kv_heads;
      const int first = kv_head * sharers + task % groups * kHeads;
      const int row = task / groups / op().kv_heads;
      const int dim = op().head_dim;
      HeadGroup group(context().workspace.of_worker(worker), *own.step, call.inputs[0], row,
                      {first, std::min((kv_head + 1) * sharers, first + kHeads)}, dim, op().score_scale,
                      op().kv_heads * dim);
      for (const float position : std::span(call.inputs[1].row<float>(row), call.inputs[1].columns)) {
        if (position >= 0 && position < static_cast<float>(group.position + 1))
          group.add(op().cached(own, group.span, static_cast<int>(position)) + kv_head * dim);
      }
      group.finish(call.output);
    });
  }
};

std::unique_ptr<OpKernel> make_sparse_attention(const Context& context, const OpProblem& problem) {
  if (dynamic_cast<const SparseGqaOp*>(problem.op.get()) != nullptr)
    return std::make_unique<SparseGqaKernel>(context, problem);
  if (dynamic_cast<const IndexerOp*>(problem.op.get()) != nullptr)
    return std::make_unique<IndexerKernel>(context, problem);
  return std::make_unique<SparseMlaKernel>(context, problem);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<OpKernel> load_sparse_attention(const Context& context, const OpProblem& problem) {
  std::unique_ptr<OpKernel> (*const make)(const Context&, const OpProblem&) =
      NYBBLE_FOR_TARGET(context.simd.target, make_sparse_attention);
  return make(context, problem);
}

}  // namespace nybble::cpu
#endif
