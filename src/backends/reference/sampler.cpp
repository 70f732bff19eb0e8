#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "backends/reference/emulation.h"

namespace nybble::reference {
namespace {

float lowest_kept_logit(std::span<const float> logits, const SamplingRow& row) {
  std::vector<float> kept(logits.begin(), logits.end());
  std::ranges::sort(kept, std::greater<>());
  const double highest = kept.front();
  const auto weight = [&](double logit) { return std::exp((logit - highest) / row.temperature); };

  std::erase_if(kept, [&](float logit) { return weight(logit) < row.min_p; });
  if (row.top_k > 0 && row.top_k < std::ssize(kept)) {
    std::erase_if(kept, [lowest = kept[row.top_k - 1]](float logit) { return logit < lowest; });
  }
  if (row.top_p >= 1) return kept.back();
  double total = 0;
  for (const float logit : kept) total += weight(logit);
  double covered = 0;
  for (const float logit : kept) {
    covered += weight(logit);
    if (covered >= row.top_p * total) return logit;
  }
  return kept.back();
}

}  // namespace

TokenScores score_tokens(std::span<const float> logits, int32_t chosen, int likeliest,
                         std::span<const uint32_t> listed) {
  const double highest = *std::ranges::max_element(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  const auto scored = [&](int32_t token) {
    return ScoredToken{token, static_cast<float>(logits[token] - highest - std::log(total))};
  };
  TokenScores scores{scored(chosen), 1, std::min<int>(likeliest, logits.size())};
  std::array<int32_t, kMaxLogprobs + 1> best{};
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    scores.rank += logits[token] > logits[chosen] ? 1 : 0;
    int place = std::min(token, scores.count);
    for (; place > 0 && logits[token] > logits[best[place - 1]]; --place) best[place] = best[place - 1];
    best[place] = token;
  }
  std::ranges::copy(listed, best.begin());
  std::transform(best.begin(), best.begin() + scores.count, scores.likeliest, scored);
  return scores;
}

int32_t draw_token(std::span<const float> logits, const SamplingRow& row) {
  const float lowest = row.filters() ? lowest_kept_logit(logits, row) : -std::numeric_limits<float>::infinity();
  int32_t best = -1;
  float best_score = 0;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < lowest) continue;
    const float score = row.score(logits[token], token);
    if (best < 0 || score > best_score) {
      best = token;
      best_score = score;
    }
  }
  return best;
}

}  // namespace nybble::reference
