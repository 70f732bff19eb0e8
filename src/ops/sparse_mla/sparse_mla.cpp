#include "ops/sparse_mla/sparse_mla.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nybble {

void SparseMlaOp::for_each_entry(const OpCall& call, int row, int position, FunctionRef<void(int)> see) const {
  const int existing = (position + 1) / group;
  if (!is_listed) {
    for (int entry = window > 0 ? std::max(0, existing - window) : 0; entry < existing; ++entry) see(entry);
    return;
  }
  for (const float entry : std::span(call.inputs[1].row<float>(row), call.inputs[1].columns)) {
    if (entry >= 0 && entry < static_cast<float>(existing)) see(static_cast<int>(entry));
  }
}

std::string SparseMlaOp::describe() const {
  return fmt::format("over a latent cache of {}{}{}", head_dim,
                     group > 1 ? fmt::format(" for each {} tokens", group) : "",
                     window > 0 ? fmt::format(", window {}", window) : "");
}

std::shared_ptr<const Op> SparseMlaOp::shard(const OpShard& shard) const {
  if (sinks.empty()) return nullptr;
  auto own = std::make_shared<SparseMlaOp>(*this);
  const Range columns = shard.inputs.front().front();
  own->sinks.assign(sinks.begin() + columns.begin / head_dim, sinks.begin() + columns.end / head_dim);
  return own;
}

void SparseMlaOp::reference(const OpCall& call, const OpHost& host) const {
  fill_cache(call, host);
  const int heads = call.inputs[0].columns / head_dim;
  const std::vector<float> zeros(head_dim);
  for (const SequenceSpan& span : host.step->sequences) {
    host.pool.run(span.rows * heads, [&](int task, int) {
      const int row = span.first_row + task / heads;
      const int head = task % heads;
      const float* query = call.inputs[0].row<float>(row) + head * head_dim;
      std::vector<std::pair<double, const float*>> terms;  // a score, and its value
      if (!sinks.empty()) terms.emplace_back(sinks[head], zeros.data());
      if (continues) {
        const float* so_far = call.inputs[is_listed ? 2 : 1].row<float>(row) + head * (head_dim + 1);
        terms.emplace_back(so_far[head_dim], so_far);
      }
      for_each_entry(call, row, span.first_position + task / heads, [&](int entry) {
        const float* key = cached(host, span, (entry + 1) * group - 1);
        const double dot =
            std::transform_reduce(key, key + head_dim, query, 0.0, std::plus<>(), std::multiplies<double>());
        terms.emplace_back(dot * score_scale, key);
      });
      if (terms.empty()) terms.emplace_back(0, zeros.data());
      const double highest = std::ranges::max(terms).first;
      std::vector<double> sums(head_dim);
      double total = 0;
      for (const auto& [score, value] : terms) {
        const double weight = std::exp(score - highest);
        total += weight;
        for (int i = 0; i < head_dim; ++i) sums[i] += weight * value[i];
      }
      float* output = call.output.row<float>(row) + head * (head_dim + (is_unfinished ? 1 : 0));
      for (int i = 0; i < head_dim; ++i) output[i] = static_cast<float>(sums[i] / total);
      if (is_unfinished) output[head_dim] = static_cast<float>(highest + std::log(total));
    });
  }
}

PortableLaunch SparseMlaOp::launch(const OpCall& call, int /*sequences*/) const {
  constexpr int kHeadsOfBlock = 4;
  const int heads = call.inputs[0].columns / head_dim;
  return {{call.rows, ceil_div(heads, kHeadsOfBlock), 1},
          {heads, is_listed ? 1 : 0, window, sinks.empty() ? 0 : 1, continues ? 1 : 0, is_unfinished ? 1 : 0},
          {score_scale}};
}

std::vector<OpProblem> sparse_mla_examples() {
  const auto op = [](const SparseMlaOp& own) { return std::make_shared<SparseMlaOp>(own); };
  std::vector<OpProblem> examples = {{op({576, 0.04F, 0}), {{576}, {9, true, 150}, {576}}, {576}}};
  for (const auto& [dim, heads] : {std::pair(21, 2), std::pair(16, 35)}) {
    const SparseMlaOp plain(dim, 0.3F, 0);
    SparseMlaOp window = plain;
    window.is_listed = false;
    window.window = 37;
    for (int head = 0; head < heads; ++head) window.sinks.push_back(2 * std::cos(static_cast<float>(2 * head)));
    window.is_unfinished = true;
    SparseMlaOp pooled = plain;
    pooled.group = 4;
    pooled.continues = true;
    SparseMlaOp all = pooled;
    all.group = 64;
    all.is_listed = false;
    const OperandShape queries = {heads * dim};
    const OperandShape unfinished = {heads * (dim + 1), true};
    examples.insert(examples.end(), {{op(plain), {{5 * dim}, {300, true, 150}, {dim}}, {5 * dim}},
                                     {op(window), {queries, {dim}}, unfinished},
                                     {op(pooled), {queries, {9, true, 40}, unfinished, {dim}}, queries},
                                     {op(all), {queries, unfinished, {dim}}, queries}});
  }
  return examples;
}

}  // namespace nybble
