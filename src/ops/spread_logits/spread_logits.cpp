#include "ops/spread_logits/spread_logits.h"

namespace nybble {

SpreadLogitsOp::SpreadLogitsOp(std::span<const int32_t> token_of_logit, int vocabulary)
    : logit_of_token(vocabulary, -1) {
  for (int logit = 0; logit < std::ssize(token_of_logit); ++logit) {
    if (token_of_logit[logit] < vocabulary) logit_of_token[token_of_logit[logit]] = logit;
  }
}

void SpreadLogitsOp::reference(const OpCall& call, const OpHost& host) const {
  host.pool.run(call.rows, [&](int row, int) {
    const float* logits = call.inputs[0].row<float>(row);
    std::ranges::transform(logit_of_token, call.output.row<float>(row),
                           [&](int32_t logit) { return logit < 0 ? kBannedLogit : logits[logit]; });
  });
}

PortableLaunch SpreadLogitsOp::launch(const OpCall& call, int /*sequences*/) const {
  return {.blocks = block_for_each_run(call), .floats = {kBannedLogit}};
}

std::vector<OpProblem> spread_logits_examples() {
  std::vector<int32_t> shuffled(301);
  for (int logit = 0; logit < std::ssize(shuffled); ++logit) shuffled[logit] = logit * 8 % 301;
  return {{std::make_shared<SpreadLogitsOp>(shuffled, 299), {{301, true}}, {299, true}},
          {std::make_shared<SpreadLogitsOp>(std::vector{6, 0, 3}, 7), {{3, true}}, {7, true}}};
}

}  // namespace nybble
