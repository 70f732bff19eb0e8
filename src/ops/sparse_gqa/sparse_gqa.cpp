#include "ops/sparse_gqa/sparse_gqa.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nybble {

std::string SparseGqaOp::describe() const { return fmt::format("over {} KV heads of {}", kv_heads, head_dim); }

std::shared_ptr<const Op> SparseGqaOp::shard(const OpShard& shard) const {
  return std::make_shared<SparseGqaOp>(shard.groups.size(), head_dim, score_scale, kind);
}

void SparseGqaOp::reference(const OpCall& call, const OpHost& host) const {
  fill_cache(call, host);
  const int heads = call.output.columns / head_dim;
  for (const SequenceSpan& span : host.step->sequences) {
    host.pool.run(span.rows * heads, [&](int task, int) {
      const int row = span.first_row + task / heads;
      const int head = task % heads;
      const auto tokens = static_cast<float>(span.first_position + row - span.first_row + 1);
      const float* query = call.inputs[0].row<float>(row) + head * head_dim;
      std::vector<std::pair<double, const float*>> terms;  // a score, and its value
      double highest = -INFINITY;
      for (const float position : std::span(call.inputs[1].row<float>(row), call.inputs[1].columns)) {
        if (!(position >= 0 && position < tokens)) continue;
        const float* key = cached(host, span, static_cast<int>(position)) + head / (heads / kv_heads) * head_dim;
        const double dot =
            std::transform_reduce(key, key + head_dim, query, 0.0, std::plus<>(), std::multiplies<double>());
        terms.emplace_back(dot * score_scale, key + kv_heads * head_dim);
        highest = std::max(highest, dot * score_scale);
      }
      std::vector<double> sums(head_dim);
      double total = terms.empty() ? 1 : 0;
      for (const auto& [score, value] : terms) {
        const double weight = std::exp(score - highest);
        total += weight;
        for (int i = 0; i < head_dim; ++i) sums[i] += weight * value[i];
      }
      float* output = call.output.row<float>(row) + head * head_dim;
      for (int i = 0; i < head_dim; ++i) output[i] = static_cast<float>(sums[i] / total);
    });
  }
}

PortableLaunch SparseGqaOp::launch(const OpCall& call, int /*sequences*/) const {
  const int heads = call.output.columns / head_dim;
  return {{call.rows, heads, 1}, {head_dim, heads / kv_heads}, {score_scale}};
}

std::vector<OpProblem> sparse_gqa_examples() {
  const auto example = [](int heads, int kv_heads, int dim, int listed) -> OpProblem {
    return {std::make_shared<SparseGqaOp>(kv_heads, dim, 1 / std::sqrt(static_cast<float>(dim)), 0),
            {{heads * dim}, {listed, true, 150}, {2 * kv_heads * dim}},
            {heads * dim}};
  };
  return {example(4, 2, 21, 300), example(70, 2, 16, 100), example(1, 1, SparseGqaOp::kMaxHeadDim, 9)};
}

}  // namespace nybble
