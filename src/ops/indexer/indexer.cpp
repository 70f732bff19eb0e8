#include "ops/indexer/indexer.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "ops/routing.h"

namespace nybble {

std::string IndexerOp::describe() const { return fmt::format("over cached keys of {}", dim); }

void IndexerOp::list_best(std::span<const uint32_t> scores, std::span<uint32_t> scratch, int tokens,
                          std::span<float> output) const {
  const int entries = static_cast<int>(scores.size());
  const int wanted = static_cast<int>(output.size()) / columns_each();
  std::ranges::fill(output, -1);
  const auto list = [&](int place, int entry) {
    for (int i = 0; i < columns_each() && place * columns_each() + i < std::ssize(output); ++i) {
      const int listed = entry * columns_each() + i;
      if (listed < tokens) output[place * columns_each() + i] = static_cast<float>(listed);
    }
  };
  list(wanted, entries);
  if (entries <= wanted || wanted == 0) {
    for (int entry = 0; entry < std::min(entries, wanted); ++entry) list(entry, entry);
    return;
  }
  std::ranges::copy(scores, scratch.begin());
  std::ranges::nth_element(scratch, scratch.begin() + wanted - 1, std::greater());
  const uint32_t lowest = scratch[wanted - 1];
  auto equals = std::ranges::count(scratch.first(wanted), lowest);
  for (int entry = 0, place = 0; entry < entries; ++entry) {
    if (scores[entry] > lowest || (scores[entry] == lowest && equals-- > 0)) list(place++, entry);
  }
}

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
      std::vector<uint32_t> scores(seen / group);
      for (int entry = 0; entry < std::ssize(scores); ++entry) scores[entry] = score_of(entry);
      std::vector<uint32_t> scratch(scores.size());
      list_best(scores, scratch, seen, {call.output.row<float>(row), size_t{1} * call.output.columns});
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
  return {example(19, IndexerOp::kMaxDim, 13), example(1, 21, 100),    example(3, 8, 23, 4),
          example(3, 8, 5, 4, false),          example(37, 16, 23, 4), example(1, 32, 100)};
}

}  // namespace nybble
