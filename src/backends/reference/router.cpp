#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/reference/emulation.h"

namespace nybble::reference {
namespace {

// Takes the first of the highest keys out.
int take_best(std::span<uint32_t> keys) {
  const auto best = std::ranges::max_element(keys);
  *best = 0;
  return static_cast<int>(best - keys.begin());
}

void drop_worse_groups(const Routing& routing, std::span<const float> biased, std::span<uint32_t> keys) {
  const int size = routing.experts / routing.groups;
  std::array<uint32_t, kMaxExperts> own{};
  std::array<uint32_t, kMaxChoices> group_keys{};
  std::ranges::copy(keys, own.begin());
  for (int group = 0; group < routing.groups; ++group) {
    const std::span<uint32_t> members(&own[group * size], size);
    const float best = biased[group * size + take_best(members)];
    group_keys[group] = choice_key(best + biased[group * size + take_best(members)]);
  }
  for (int kept = 0; kept < routing.kept_groups; ++kept) take_best(group_keys);
  for (int expert = 0; expert < routing.experts; ++expert) {
    if (group_keys[expert / size] != 0) keys[expert] = 0;
  }
}

void choose(const Routing& routing, std::span<const float> logits, int32_t* choices, float* weights) {
  const bool softmax = routing.scoring == Scoring::kSoftmax;
  const float highest = *std::ranges::max_element(logits);
  const auto score = [&](float logit) {
    return softmax ? std::exp(double{logit} - highest) : 1 / (1 + std::exp(-double{logit}));
  };
  std::array<float, kMaxExperts> biased;
  std::array<uint32_t, kMaxExperts> all_keys;
  const std::span<uint32_t> keys(all_keys.data(), logits.size());
  double total = softmax ? 0 : 1;
  for (int expert = 0; expert < routing.experts; ++expert) {
    if (softmax) total += score(logits[expert]);
    biased[expert] = softmax ? logits[expert] : static_cast<float>(score(logits[expert]));
    if (!routing.choice_bias.empty()) biased[expert] += routing.choice_bias[expert];
    keys[expert] = choice_key(biased[expert]);
  }
  if (routing.kept_groups < routing.groups) drop_worse_groups(routing, biased, keys);
  double chosen = 1e-20;
  for (int place = 0; place < routing.top_k; ++place) {
    choices[place] = take_best(keys);
    chosen += score(logits[choices[place]]);
  }
  for (int place = 0; place < routing.top_k; ++place) {
    weights[place] = score(logits[choices[place]]) / (routing.renormalizes ? chosen : total) * routing.factor;
  }
}

class HostRouter : public Router {
 public:
  HostRouter(HostBackend& backend, Routing routing) : backend_(backend), routing_(std::move(routing)) {
    Routes& routes = backend.routes();
    const size_t pairs = std::max(routes.pairs.size(), size_t{1} * backend.options().limits.rows * routing_.places());
    routes.choices.resize(pairs);
    routes.weights.resize(pairs);
    routes.pairs.resize(pairs);
    routes.starts.reserve(routing_.members() + 1);
  }

  void route(const Matrix& logits, int tokens) override {
    Routes& routes = backend_.routes();
    const int places = routing_.places();
    backend_.pool().run(tokens, [&](int token, int) {
      int32_t* choices = &routes.choices[token * places];
      if (routing_.scoring == Scoring::kEveryExpert) return std::iota(choices, choices + places, 0);
      const float* own = logits.row<float>(token);
      float* weights = &routes.weights[token * places];
      choose(routing_, {own, size_t{1} * routing_.experts}, choices, weights);
      if (routing_.shared == SharedExpert::kNone) return;
      choices[places - 1] = routing_.experts;
      weights[places - 1] =
          routing_.shared == SharedExpert::kGated ? 1 / (1 + std::exp(-double{own[routing_.experts]})) : 1;
    });
    // A counting sort, which fills each expert's range from its end.
    routes.starts.assign(routing_.members() + 1, 0);
    for (int pair = 0; pair < tokens * places; ++pair) ++routes.starts[routes.choices[pair]];
    std::partial_sum(routes.starts.begin(), routes.starts.end(), routes.starts.begin());
    for (int pair = tokens * places; pair-- > 0;) routes.pairs[--routes.starts[routes.choices[pair]]] = pair;
  }

  void combine(const Matrix& pair_outputs, const Matrix& residual, int tokens) override {
    backend_.pool().run(tokens, [&](int token, int) {
      float* sums = residual.row<float>(token);
      for (int pair = token * routing_.places(); pair < (token + 1) * routing_.places(); ++pair) {
        const float weight = backend_.routes().weights[pair];
        const float* values = pair_outputs.row<float>(pair);
        for (int i = 0; i < residual.columns; ++i) sums[i] += weight * values[i];
      }
    });
  }

  void sum(const Matrix& pair_outputs, const Matrix& output, int tokens) override {
    for (int token = 0; token < tokens; ++token) std::fill_n(output.row<float>(token), output.columns, 0.0F);
    combine(pair_outputs, output, tokens);
  }

 private:
  HostBackend& backend_;
  Routing routing_;
};

}  // namespace

std::unique_ptr<Router> make_router(HostBackend& backend, const Routing& routing) {
  return std::make_unique<HostRouter>(backend, routing);
}

}  // namespace nybble::reference
