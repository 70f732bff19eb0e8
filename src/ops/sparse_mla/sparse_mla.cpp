#include "ops/sparse_mla/sparse_mla.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nybble {
namespace {

std::vector<int> entries_to_see(const SparseMlaOp& op, const OpCall& call, int row, int existing) {
  std::vector<int> entries;
  if (!op.is_listed) {
    entries.resize(op.window > 0 ? std::min(existing, op.window) : existing);
    std::iota(entries.begin(), entries.end(), existing - static_cast<int>(entries.size()));
    return entries;
  }
  for (const float entry : std::span(call.inputs[1].row<float>(row), call.inputs[1].columns)) {
    if (entry >= 0 && entry < static_cast<float>(existing)) entries.push_back(static_cast<int>(entry));
  }
  return entries;
}

}  // namespace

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
      for (const int entry : entries_to_see(*this, call, row, (span.first_position + task / heads + 1) / group)) {
        const float* key = cached(host, span, (entry + 1) * group - 1);
        const double dot =
            std::transform_reduce(key, key + head_dim, query, 0.0, std::plus<>(), std::multiplies<double>());
        terms.emplace_back(dot * score_scale, key);
      }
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
  const SparseMlaOp plain(21, 0.3F, 0);
  SparseMlaOp window = plain;
  window.is_listed = false;
  window.window = 37;
  window.sinks = {1, -2};
  window.is_unfinished = true;
  SparseMlaOp pooled = plain;
  pooled.group = 4;
  pooled.continues = true;
  SparseMlaOp all = pooled;
  all.group = 64;
  all.is_listed = false;
  const auto op = [](const SparseMlaOp& own) { return std::make_shared<SparseMlaOp>(own); };
  return {{op({576, 0.04F, 0}), {{576}, {9, true, 150}, {576}}, {576}},
          {op(plain), {{5 * 21}, {300, true, 150}, {21}}, {5 * 21}},
          {op(window), {{42}, {21}}, {44, true}},
          {op(pooled), {{42}, {9, true, 40}, {44, true}, {21}}, {42}},
          {op(all), {{42}, {44, true}, {21}}, {42}}};
}

}  // namespace nybble
