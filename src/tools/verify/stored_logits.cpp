#include "tools/verify/stored_logits.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <numeric>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace nybble {
namespace {

void require_file(bool works) {
  if (!works) fail("cannot keep logits in a temporary file: {}", std::generic_category().message(errno));
}

double mean(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
}

}  // namespace

double log_partition(std::span<const float> logits) {
  const float highest = *std::ranges::max_element(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  return highest + std::log(total);
}

StoredLogits::StoredLogits() : file_(std::tmpfile()) { require_file(file_ != nullptr); }

void StoredLogits::add(int position, std::span<const float> logits) {
  if (count_++ == 0) first_position_ = position;
  own_.resize(logits.size());
  require_file(std::fwrite(logits.data(), logits.size_bytes(), 1, file_.get()) == 1);
}

void StoredLogits::compare(int position, std::span<const float> reference, std::optional<int32_t> next_token) {
  if (position < first_position_ || position >= first_position_ + count_) return;
  if (position == first_position_) require_file(std::fseek(file_.get(), 0, SEEK_SET) == 0);
  require_file(std::fread(own_.data(), reference.size_bytes(), 1, file_.get()) == 1);
  const double own_total = log_partition(own_);
  const double reference_total = log_partition(reference);
  double divergence = 0;
  for (size_t i = 0; i < own_.size(); ++i) {
    const double log_reference = reference[i] - reference_total;
    divergence += std::exp(static_cast<float>(log_reference)) * (log_reference - (own_[i] - own_total));
  }
  divergences_.push_back(std::max(divergence, 0.0));
  if (std::ranges::max_element(own_) - own_.begin() == std::ranges::max_element(reference) - reference.begin())
    ++agreeing_;
  if (!next_token) return;
  ++predicted_;
  surprise_ += own_total - own_[*next_token];
  reference_surprise_ += reference_total - reference[*next_token];
}

Divergence StoredLogits::take_divergence() {
  const std::vector<double> divergences = std::exchange(divergences_, {});
  const size_t count = divergences.size();
  const int predicted = std::exchange(predicted_, 0);
  Divergence result{.tokens = static_cast<int>(count),
                    .kl = mean(divergences),
                    .top1_agreement = std::exchange(agreeing_, 0) / static_cast<double>(count),
                    .perplexity = std::exp(std::exchange(surprise_, 0) / predicted),
                    .reference_perplexity = std::exp(std::exchange(reference_surprise_, 0) / predicted)};
  const size_t quarter = (count + 3) / 4;
  for (size_t first = 0; first < count; first += quarter) {
    result.worst_quarter_kl = std::max(result.worst_quarter_kl,
                                       mean(std::span(divergences).subspan(std::min(first, count - quarter), quarter)));
  }
  return result;
}

}  // namespace nybble
