#include "ops/indexer/indexer.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "ops/routing.h"

namespace nybble {

std::string IndexerOp::describe() const { return fmt::format("over cached keys of {}", dim); }

void IndexerOp::reference(const OpCall& call, const OpHost& host) const {
  fill_cache(call, host);
  for (const SequenceSpan& span : host.step->sequences) {
    host.pool.run(span.rows, [&](int offset, int) {
      const int row = span.first_row + offset;
      const auto score_of = [&](int entry) {
        const float* key = cached(host, span, (entry + 1) * group - 1);
        double score = 0;
        for (int head = 0; head < call.inputs[1].columns; ++head) {
          const double dot = std::transform_reduce(key, key + dim, call.inputs[0].row<float>(row) + head * dim, 0.0,
                                                   std::plus<>(), std::multiplies<double>());
          score += call.inputs[1].row<float>(row)[head] * std::max(dot, 0.0);
        }
        return choice_key(static_cast<float>(score));
      };
      const int seen = span.first_position + offset + 1;
      const int wanted = call.output.columns / columns_each();
      std::vector<int> entries(seen / group);
      std::iota(entries.begin(), entries.end(), 0);
      if (std::ssize(entries) > wanted) {
        std::vector<uint32_t> scores(entries.size());
        std::ranges::transform(entries, scores.begin(), score_of);
        std::ranges::stable_sort(entries, std::greater(), [&](int entry) { return scores[entry]; });
        entries.resize(wanted);
        std::ranges::sort(entries);
      }
      entries.resize(wanted, -1);
      entries.push_back(seen / group);
      for (int i = 0; i < call.output.columns; ++i) {
        const int listed = entries[i / columns_each()] * columns_each() + i % columns_each();
        call.output.row<float>(row)[i] = static_cast<float>(listed < 0 || listed >= seen ? -1 : listed);
      }
    });
  }
}

PortableLaunch IndexerOp::launch(const OpCall& call, int /*sequences*/) const {
  return {{call.rows, 1, 1}, {columns_each()}};
}

// With one head, half of all scores are equal.
std::vector<OpProblem> indexer_examples() {
  const auto example = [](int heads, int dim, int chosen, int group = 1, bool lists_tokens = true) -> OpProblem {
    const auto op = std::make_shared<IndexerOp>(dim, 0);
    op->group = group;
    op->lists_tokens = lists_tokens;
    return {op, {{heads * dim}, {heads, true}, {dim}}, {chosen, true}};
  };
  return {example(19, IndexerOp::kMaxDim, 13), example(1, 21, 100), example(3, 8, 23, 4), example(3, 8, 5, 4, false)};
}

}  // namespace nybble
