#include "tools/calibration/sensitivity.h"

#include <cmath>

#include "base/progress.h"
#include "formats/derived_weights.h"
#include "tools/calibration/evaluate.h"

namespace nybble {
namespace {

// Floats of the same type, so that the same kernel takes them.
std::shared_ptr<const WeightSource> with_rounding_errors(const std::shared_ptr<const WeightSource>& floats,
                                                         const WeightFormat& format) {
  const auto quantized = std::make_shared<QuantizedWeights>(floats, format);
  const Element type = floats->format().element;
  return std::make_shared<ComputedWeights>(type, floats->rows(), floats->columns(), [=](Range rows, float* values) {
    for (const float value : rounded_rows(*quantized, rows)) *values++ = decode(type, encode(type, value));
  });
}

// Runs on its floats, or on rounded weights while the trial names it.
class TriedLinear : public Linear {
 public:
  TriedLinear(Backend& backend, const LinearSlot& slot, const ModuleFormats& trial)
      : backend_(backend),
        modules_(slot.modules),
        grouped_(slot.grouped),
        selection_(slot.selection),
        floats_(selection_.load(backend, grouped_)),
        trial_(trial) {}

  void apply(const Matrix& input, const Matrix& output, int tokens) override {
    if (std::ranges::none_of(modules_, [&](const std::string& module) { return trial_.contains(module); }))
      return floats_->apply(input, output, tokens);
    GroupedLinear rounded = grouped_;
    for (LinearLayer& member : rounded.members) {
      for (size_t i = 0; i < std::min(member.parts.size(), modules_.size()); ++i) {
        const auto format = trial_.find(modules_[i]);
        std::shared_ptr<const WeightSource>& weights = member.parts[i].weights;
        if (format != trial_.end() && !weights->format().has_scales())
          weights = with_rounding_errors(weights, format->second);
      }
    }
    selection_.load(backend_, rounded)->apply(input, output, tokens);
  }
  void look_up(const Matrix& output, int first_token) override { floats_->look_up(output, first_token); }

 private:
  Backend& backend_;
  std::vector<std::string> modules_;
  GroupedLinear grouped_;
  Selection selection_;
  std::unique_ptr<Linear> floats_;
  const ModuleFormats& trial_;
};

class TrialLoader : public KernelLoader {
 public:
  explicit TrialLoader(const ModuleFormats& trial) : trial_(trial) {}

  std::unique_ptr<Linear> linear(Backend& backend, const LinearSlot& slot) const override {
    return std::make_unique<TriedLinear>(backend, slot, trial_);
  }

 private:
  const ModuleFormats& trial_;
};

double divergence_between(std::span<const float> reference, std::span<const float> logits) {
  const double reference_total = log_partition(reference);
  const double shift = log_partition(logits) - reference_total;
  double sum = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    const double probability = std::exp(reference[i] - reference_total);
    if (probability > 0) sum += probability * (reference[i] - logits[i] + shift);
  }
  return sum;
}

}  // namespace

std::vector<float> rounded_rows(const WeightSource& quantized, Range rows) {
  WeightPanel panel;
  quantized.read_rows(rows, panel);
  const float outer = quantized.outer_scale();
  std::vector<float> values(panel.codes.size());
  for (int row = 0; row < panel.rows; ++row) {
    for (int column = 0; column < panel.columns; ++column)
      values[panel.index(row, column)] = panel.dequantized(row, column) * outer;
  }
  return values;
}

std::vector<double> measure_divergences(const FloatModel& model, const Sequences& text,
                                        const std::vector<RoundingTrial>& trials) {
  // Short sequences from more places tell more, and the floats' logits wait in memory for every second token.
  constexpr int kTokens = 1024;
  constexpr int kLongest = 128;
  constexpr int kStride = 2;
  const int length = std::max(kLongest, kTokens / static_cast<int>(text.size()));
  Sequences sample;
  for (const std::vector<int32_t>& tokens : text) {
    if (count_tokens(sample) >= kTokens) break;
    sample.emplace_back(tokens.begin(), tokens.begin() + std::min<int64_t>(length, std::ssize(tokens)));
  }
  ModuleFormats trial;
  Engine engine(plan_scoring(model.folder, model.options, sample), TrialLoader(trial));
  std::vector<std::vector<float>> reference;
  score_all(engine, sample, [&](int position, std::span<const float> logits, std::optional<int32_t>) {
    if (position % kStride == 0) reference.emplace_back(logits.begin(), logits.end());
  });
  ProgressBar progress("Measuring layers");
  std::vector<double> divergences;
  divergences.reserve(trials.size());
  uint64_t total = 0;
  for (const RoundingTrial& next : trials) total += next.bytes;
  uint64_t done = 0;
  for (const RoundingTrial& next : trials) {
    trial = next.formats;
    engine.reset_prefix_cache();
    double sum = 0;
    score_all(engine, sample, [&](int position, std::span<const float> logits, std::optional<int32_t>) {
      if (position % kStride == 0) sum += divergence_between(reference[position / kStride], logits);
    });
    divergences.push_back(sum / reference.size());
    progress.update(done += next.bytes, total);
  }
  return divergences;
}

}  // namespace nybble
