// Draws the emulation's token in a few passes over the logits, with no sort.
//
// Min-p and top-k become a lowest logit. Top-p is checked only for the winner of the draw: if it lies outside the
// nucleus, so does every token that is no likelier, and the same noise is tried on the rest.

#include <array>
#include <bit>
#include <functional>
#include <limits>

#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/sampler.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

using Logits = std::span<const float>;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The first token from `token` on whose logit is at least `lowest`, or the size of the vocabulary.
HWY_INLINE size_t find_at_least(Logits logits, size_t token, float lowest) {
  if (token < logits.size() && logits[token] >= lowest) return token;
  for (; token + kLanes <= logits.size(); token += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kF32, hn::Ge(hn::LoadU(kF32, &logits[token]), hn::Set(kF32, lowest)));
    if (lane >= 0) return token + lane;
  }
  while (token < logits.size() && logits[token] < lowest) ++token;
  return token;
}

float highest_logit(Logits logits) {
  Floats lanes = hn::Set(kF32, -kInfinity);
  size_t token = 0;
  for (; token + kLanes <= logits.size(); token += kLanes) lanes = hn::Max(lanes, hn::LoadU(kF32, &logits[token]));
  float highest = max_of(lanes);
  for (; token < logits.size(); ++token) highest = std::max(highest, logits[token]);
  return highest;
}

class Draw {
 public:
  Draw(Logits logits, const SamplingRow& row)
      : logits_(logits), row_(row), highest_(highest_logit(logits)), likeliest_(find_at_least(logits, 0, highest_)) {}

  int32_t token(std::vector<float>& scratch) const {
    if (row_.temperature == 0) return likeliest_;
    float kept = row_.min_p > 0 ? lowest_by_min_p() : -kInfinity;
    if (row_.top_k > 0 && row_.top_k < std::ssize(logits_)) kept = lowest_by_top_k(kept, scratch);
    int32_t winner = best_from(kept);
    while (row_.top_p < 1 && !in_nucleus(logits_[winner], kept)) {
      winner = best_from(std::nextafter(logits_[winner], kInfinity));
    }
    return winner;
  }

 private:
  double weight(double logit) const { return std::exp((logit - highest_) / row_.temperature); }

  // Bisects the floats, as integers of the same order.
  float lowest_by_min_p() const {
    const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; };
    int64_t dropped = flip(std::bit_cast<int32_t>(-kInfinity));
    int64_t kept = flip(std::bit_cast<int32_t>(highest_));
    while (kept - dropped > 1) {
      const int64_t middle = (kept + dropped) / 2;
      (weight(std::bit_cast<float>(flip(middle))) < row_.min_p ? dropped : kept) = middle;
    }
    return std::bit_cast<float>(flip(kept));
  }

  // Collects logits that may be among the k highest, and raises the bar whenever it holds twice as many.
  float lowest_by_top_k(float lowest, std::vector<float>& candidates) const {
    const size_t k = row_.top_k;
    float bar = lowest;
    const auto prune = [&] {
      std::nth_element(candidates.begin(), candidates.begin() + k - 1, candidates.end(), std::greater<>());
      candidates.resize(k);
      lowest = candidates.back();
      bar = std::nextafter(lowest, kInfinity);
    };
    candidates.clear();
    for (size_t token = 0; (token = find_at_least(logits_, token, bar)) < logits_.size(); ++token) {
      candidates.push_back(logits_[token]);
      if (candidates.size() == 2 * k) prune();
    }
    if (candidates.size() >= k) prune();
    return lowest;
  }

  // The first token with the highest score, of those whose logit is at least `lowest`.
  int32_t best_from(float lowest) const {
    // The noise is below -ln u, and n leading zeros of the bits make u at least 2^-(n + 1). 0.7 exceeds ln 2.
    std::array<float, 33> max_noise{};
    for (int zeros = 0; zeros <= 32; ++zeros) max_noise[zeros] = row_.temperature * (0.7F * (zeros + 1));
    int32_t best = likeliest_;
    float best_score = row_.score(highest_, best);
    // Below this bar no noise can help. The step down covers the rounding of the score.
    const float hopeless = std::nextafter(std::nextafter(best_score, -kInfinity) - max_noise[32], -kInfinity);
    const float bar = hopeless > lowest ? hopeless : lowest;
    for (size_t token = 0; (token = find_at_least(logits_, token, bar)) < logits_.size(); ++token) {
      if (logits_[token] + max_noise[std::countl_zero(row_.noise_bits(token))] < best_score) continue;
      const float score = row_.score(logits_[token], token);
      if (score > best_score || (score == best_score && token < best)) {
        best = token;
        best_score = score;
      }
    }
    return best;
  }

  // Whether the tokens above `logit` hold less than top_p of the weight of those from `lowest` up.
  bool in_nucleus(float logit, float lowest) const {
    if (logit == highest_) return true;
    constexpr size_t kRun = 32 * kLanes;  // summed in fp32
    const size_t vectorised = logits_.size() / kRun * kRun;
    double above = 0;
    double total = 0;
    const auto add_exactly = [&](Logits logits) {
      for (const float other : logits) {
        const double share = other >= lowest ? weight(other) : 0;
        total += share;
        if (other > logit) above += share;
      }
    };
    for (size_t first = 0; first < vectorised; first += kRun) {
      Floats run_above = hn::Zero(kF32);
      Floats run_total = hn::Zero(kF32);
      for (size_t token = first; token < first + kRun; token += kLanes) {
        const Floats others = hn::LoadU(kF32, &logits_[token]);
        const Floats exponents = hn::Div(hn::Sub(others, hn::Set(kF32, highest_)), hn::Set(kF32, row_.temperature));
        const Floats shares = hn::IfThenElseZero(hn::Ge(others, hn::Set(kF32, lowest)), exp_nonpositive(exponents));
        run_total = hn::Add(run_total, shares);
        run_above = hn::Add(run_above, hn::IfThenElseZero(hn::Gt(others, hn::Set(kF32, logit)), shares));
      }
      above += sum_of(run_above);
      total += sum_of(run_total);
    }
    add_exactly(logits_.subspan(vectorised));
    // The fp32 sums are good to 1e-5. A closer call is settled in the emulation's precision.
    if (std::abs(above - row_.top_p * total) < 1e-4 * above) {
      above = total = 0;
      add_exactly(logits_);
    }
    return above < row_.top_p * total;
  }

  Logits logits_;
  const SamplingRow& row_;
  float highest_;
  int32_t likeliest_;
};

int32_t draw(Logits logits, const SamplingRow& row, std::vector<float>& scratch) {
  return Draw(logits, row).token(scratch);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

int32_t draw_token(const Simd& simd, std::span<const float> logits, const SamplingRow& row,
                   std::vector<float>& scratch) {
  int32_t (*const kernel)(std::span<const float>, const SamplingRow&, std::vector<float>&) =
      NYBBLE_FOR_TARGET(simd.target, draw);
  return kernel(logits, row, scratch);
}

}  // namespace nybble::cpu
#endif
