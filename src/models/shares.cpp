#include "models/shares.h"

#include <numeric>

namespace nybble {

std::optional<int> cut_unit(const Part& part) {
  const auto& [weights, rounding, transform] = part.scheme;
  const bool scales_tokens = rounding && rounding->group == 0 && rounding->rule != ScaleRule::kStatic;
  const int rotated = transform.rotation ? transform.rotation->size() : 0;
  if (scales_tokens || !transform.order.empty() || rotated == part.inputs()) return std::nullopt;
  int64_t unit = kLeastUnit;
  for (const int run : {weights.has_scales() ? weights.group : 0, rounding ? rounding->group : 0, rotated})
    unit = std::min<int64_t>(std::lcm(unit, std::max(run, 1)), part.inputs());
  return static_cast<int>(unit);
}

HeadShare share_heads(Rank rank, int heads, int kv_heads, const Part& output) {
  const int head_dim = output.inputs() / heads;
  const int group = heads / kv_heads;
  const int inputs_together = cut_unit(output).value_or(1);
  const int together = inputs_together / std::gcd(inputs_together, head_dim);
  if (kv_heads >= rank.count || (kv_heads > 1 && group % together != 0)) {
    const Range own = rank.share(kv_heads, together / std::gcd(together, group));
    return {scaled(own, group), own};
  }
  // The last KV heads get the spare ranks, so that the leader's share is a largest one.
  for (int kv_head = 0, first_rank = 0;; ++kv_head) {
    const int team = Rank{kv_heads - 1 - kv_head, kv_heads}.share(rank.count).size();
    if (rank.index < first_rank + team) {
      const Range own = Rank{rank.index - first_rank, team}.share(group, together);
      return {{kv_head * group + own.begin, kv_head * group + own.end}, {kv_head, kv_head + (own.size() > 0 ? 1 : 0)}};
    }
    first_rank += team;
  }
}

SplitMatrix add_split_matrix(Model& model, const Part& whole, const ProjectionStyle& style) {
  const Range rows = model.placement.rank.share(whole.outputs(), kLeastUnit);
  if (rows.size() == 0) return {nullptr, rows};
  const Projection added(model, {whole.with_rows(rows)}, style);
  return {&model.linears.back(), rows};
}

BlockOutput::BlockOutput(Model& model, const Part& whole, Range inputs)
    : inputs_(inputs), outputs_{0, whole.outputs()} {
  const Rank rank = model.placement.rank;
  if (rank.count > 1 && !cut_unit(whole)) {
    gathered_columns_ = whole.inputs();
    model.workspace.reserve(Workspace::kJoined, gathered_columns_);
    outputs_ = rank.share(whole.outputs(), kLeastUnit);
    if (outputs_.size() > 0)
      product_.emplace(model, std::vector{whole.with_rows(outputs_)}, ProjectionStyle{Epilogue::kAccumulate});
  } else if (inputs.size() > 0) {
    // Only the leader's term holds the residual stream.
    product_.emplace(model, std::vector{whole.with_columns(inputs)},
                     ProjectionStyle{rank.leads() ? Epilogue::kAccumulate : Epilogue::kStore});
  } else {
    outputs_ = {};
  }
}

void BlockOutput::apply(Backend& backend, const Workspace& workspace, const Matrix& input, const Matrix& residual,
                        int rows) const {
  const Matrix whole = gathered_columns_ > 0 ? workspace.matrix(Workspace::kJoined, gathered_columns_) : input;
  if (gathered_columns_ > 0) {
    clear_outside(backend, whole, inputs_, rows);
    if (inputs_.size() > 0) backend.copy(input, whole.slice(inputs_), rows, {});
    backend.sum_over_ranks(whole, rows);
  }
  clear_outside(backend, residual, outputs_, rows);
  if (product_) product_->apply(whole, residual.slice(outputs_), rows);
}

}  // namespace nybble
