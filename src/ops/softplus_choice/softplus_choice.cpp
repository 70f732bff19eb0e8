#include "ops/softplus_choice/softplus_choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/routing.h"

namespace nybble {

void SoftplusChoiceOp::reference(const OpCall& call, const OpHost& host) const {
  const int experts = call.output.columns;
  host.pool.run(call.rows, [&](int row, int) {
    const auto score_of = [&](int expert) {
      const double logit = call.inputs[0].row<float>(row)[expert];
      return std::sqrt(std::max(logit, 0.0) + std::log1p(std::exp(-std::abs(logit))));
    };
    std::vector<int> chosen(experts);
    if (call.inputs.size() > 1) {
      std::copy_n(call.inputs[1].row<float>(row), top_k, chosen.begin());
    } else {
      std::vector<uint32_t> keys(experts);
      for (int i = 0; i < experts; ++i) keys[i] = choice_key(static_cast<float>(score_of(i) + biases[i]));
      std::iota(chosen.begin(), chosen.end(), 0);
      std::ranges::stable_sort(chosen, std::greater(), [&](int expert) { return keys[expert]; });
    }
    chosen.resize(top_k);
    for (int expert = 0; expert < experts; ++expert) {
      const auto times = static_cast<double>(std::ranges::count(chosen, expert));
      call.output.row<float>(row)[expert] =
          times == 0 ? kNotChosen : std::max(static_cast<float>(std::log(times * score_of(expert))), kLeastChosen);
    }
  });
}

PortableLaunch SoftplusChoiceOp::launch(const OpCall& call, int /*sequences*/) const {
  return {{call.rows, 1, 1}, {top_k}, {kNotChosen, kLeastChosen}};
}

std::vector<OpProblem> softplus_choice_examples() {
  const auto op = [](int experts) {
    std::vector<float> biases(experts);
    for (int i = 0; i < experts; ++i) biases[i] = 0.3F * std::sin(static_cast<float>(i));
    return std::make_shared<SoftplusChoiceOp>(3, std::move(biases));
  };
  return {{op(301), {{301, true}}, {301, true}}, {op(5), {{5, true}, {8, true, 5}}, {5, true}}};
}

}  // namespace nybble
