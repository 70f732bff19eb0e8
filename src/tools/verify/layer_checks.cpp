#include "tools/verify/layer_checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/progress.h"
#include "formats/derived_weights.h"
#include "tools/verify/bench.h"
#include "tools/verify/op_checks.h"

namespace nybble {
namespace {

// Every regime of every linear kernel has one of these.
constexpr std::array kBatchSizes = {1, 4, 8, 16, 64, 200};
// Experts share the rows, so on a GPU their widest tile takes more.
constexpr int kLargestExpertBatch = 1024;

// The emulation's rows. An error is relative to its row's length, or to the median length if that is more: in a row
// that a gate has all but shut, what is left is noise.
class Expected {
 public:
  Expected(std::vector<float> values, size_t columns) : values_(std::move(values)), columns_(columns) {
    const std::vector<float> zeros(columns);
    for (size_t row = 0; row < values_.size() / columns; ++row) lengths_.push_back(distance(row, zeros.data()));
    std::vector<double> sorted = lengths_;
    std::ranges::sort(sorted);
    for (double& length : lengths_) length = std::max(length, sorted[sorted.size() / 2]);
  }

  double error(size_t row, const float* actual) const {
    const double apart = distance(row, actual);
    return apart == 0 || std::isinf(apart) ? apart : apart / lengths_[row];
  }

 private:
  double distance(size_t row, const float* other) const {
    double squares = 0;
    for (size_t i = 0; i < columns_; ++i) squares += std::pow(double{other[i]} - values_[row * columns_ + i], 2);
    return std::isfinite(squares) ? std::sqrt(squares) : INFINITY;
  }

  std::vector<float> values_;
  size_t columns_;
  std::vector<double> lengths_;
};

// A fault shows in many rows. A few are far off under any right kernel: where a code flips, or where huge activations
// cancel, as at the first token. So the worst tenth count only a twenty-fifth.
double overall(std::vector<double> errors) {
  std::ranges::sort(errors, std::greater<>());
  return std::max(errors[errors.size() / 10], errors.front() / 25);
}

// "model.layers.0.mlp.gate_proj+up_proj"
std::string name_of(const LinearSlot& slot) {
  std::string name = slot.modules.front();
  for (size_t i = 1; i < slot.modules.size(); ++i) {
    if (slot.modules[i] != slot.modules[i - 1])
      name.append("+").append(slot.modules[i], slot.modules[i].rfind('.') + 1);
  }
  if (const size_t experts = slot.grouped.present().size(); slot.role == LinearSlot::Role::kExperts)
    name += fmt::format(" ({} experts)", experts);
  return name;
}

// The emulation is too slow for hundreds of experts, so tokens are sent to a few, from the first to the last.
GroupedLinear with_few_experts(GroupedLinear grouped) {
  const std::vector<int> present = grouped.present();
  const size_t count = std::max(8, grouped.pairs_a_token());
  if (present.size() <= count) return grouped;
  std::vector<LinearLayer> members(grouped.members.size());
  for (size_t i = 0; i < count; ++i) {
    const int index = present[i * (present.size() - 1) / (count - 1)];
    members[index] = std::move(grouped.members[index]);
  }
  grouped.members = std::move(members);
  return grouped;
}

std::vector<float> noise_rows(size_t columns) {
  std::vector<float> rows(kRecordedLinearRows * columns);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = round_to_bf16(noise(0, i));
  return rows;
}

LayerCheck check(const Recorded<LinearSlot>& recorded, const Bench& device, const Bench& host,
                 const KernelLoader& loader) {
  const LinearSlot& slot = recorded.slot;
  // MLA's expansion runs only for long chunks, and so may have no recording.
  const std::vector<float> rows = recorded.rows.empty() ? noise_rows(slot.grouped.problem().inputs) : recorded.rows;
  const GroupedLinear grouped = with_few_experts(slot.grouped);
  const LinearProblem& problem = grouped.problem();
  const size_t columns = problem.output_columns();
  const size_t pairs = grouped.pairs_a_token();
  const Expected expected(host.run(*host.backend().load_emulated(grouped), grouped, rows, {0, kRecordedLinearRows}),
                          columns);
  const std::unique_ptr<Linear> kernel = loader.linear(device.backend(), slot);
  std::vector<int> sizes(kBatchSizes.begin(), kBatchSizes.end());
  if (slot.role == LinearSlot::Role::kExperts && device.backend().is_asynchronous())
    sizes.push_back(kLargestExpertBatch);
  std::vector<double> errors(kRecordedLinearRows * pairs);
  for (const int size : sizes) {
    for (int first = 0; first < kRecordedLinearRows; first += size) {
      const std::vector<float> actual = device.run(*kernel, grouped, rows, {first, first + size});
      for (size_t row = 0; row < size * pairs; ++row) {
        const size_t source = (first * pairs + row) % errors.size();
        errors[source] = std::max(errors[source], expected.error(source, &actual[row * columns]));
      }
    }
  }
  // The last bit of a norm or a rotation can flip a code, and dynamic integers have a tie in every row.
  const std::optional<ActivationRounding>& rounding = problem.scheme.activations;
  double tolerance = slot.selection.tolerance;
  if (rounding && (grouped.norm || !problem.scheme.transform.empty())) {
    const bool ties = is_integer(rounding->element) && rounding->rule == ScaleRule::kAbsMax;
    tolerance += ties ? 2.0 / middle_code(rounding->element) : 0.004;
  }
  const double gating = problem.epilogue == Epilogue::kGated ? 2 : 1;
  return {name_of(slot), slot.selection.kernel, overall(errors), gating * tolerance};
}

LayerCheck check(const Recorded<AttentionSlot>& recorded, const Bench& device, const Bench& host,
                 const KernelLoader& loader) {
  const auto& [slot, rows] = recorded;
  const int columns = slot.layer.problem.output_columns();
  const Expected expected(host.run(*host.backend().load_emulated(slot.layer), slot.layer, rows), columns);
  const std::vector<float> actual = device.run(*loader.attention(device.backend(), slot), slot.layer, rows);
  std::vector<double> errors(kBenchContext);
  for (size_t row = 0; row < kBenchContext; ++row) errors[row] = expected.error(row, &actual[row * columns]);
  return {slot.module, slot.selection.kernel, overall(errors), slot.selection.tolerance};
}

// Experts that are identity matrices hand their rounded inputs back. The error is the share of codes that differ.
LayerCheck check_codes(const Recorded<LinearSlot>& recorded, const Bench& device, const Bench& host) {
  constexpr int kMaxInputs = 1024;
  const auto& [slot, rows] = recorded;
  const size_t inputs = slot.grouped.problem().inputs;
  const int size = std::min<int>(inputs, kMaxInputs);
  const auto identity = std::make_shared<IdentityWeights>(size, slot.grouped.problem().scheme.weights.has_scales());
  GroupedLinear grouped{.members = std::vector<LinearLayer>(slot.grouped.members.size()),
                        .routing = slot.grouped.routing};
  for (const int index : with_few_experts(slot.grouped).present()) {
    grouped.members[index] = {
        {{identity->format(), slot.grouped.members[index].problem.scheme.activations}, size, size}, {{identity, {}}}};
  }
  // Both sides get the same bits, since the last bit of a norm could flip a code.
  std::vector<float> values;
  for (size_t first = 0; first < rows.size(); first += inputs) {
    const std::span<const float> row(&rows[first], inputs);
    const double length = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 1e-12) / inputs);
    for (int i = 0; i < size; ++i)
      values.push_back(round_to_bf16(slot.grouped.norm ? row[i] * slot.grouped.norm->weight[i] / length : row[i]));
  }
  const Range tokens = {0, kRecordedLinearRows};
  const std::vector<float> expected = host.run(*host.backend().load_emulated(grouped), grouped, values, tokens);
  const std::vector<float> actual =
      device.run(*slot.selection.load(device.backend(), grouped), grouped, values, tokens);
  // A GPU may hold a code times its scale in bf16, which is still nearer than any other code.
  // Folding moves a faint value by less than any larger one's step.
  const bool folds =
      slot.selection.folds_activations && is_power_of_two_rule(slot.grouped.problem().scheme.activations.value().rule);
  double wrong = 0;
  for (size_t row = 0; row < actual.size(); row += size) {
    const float faint =
        folds ? 0x1p-17F * std::accumulate(&expected[row], &expected[row] + size, 0.0F, larger_magnitude) : 0;
    for (size_t i = row; i < row + size; ++i)
      wrong += std::abs(actual[i] - expected[i]) <= std::max(faint, std::abs(expected[i]) / 256) ? 0 : 1;
  }
  return {name_of(slot) + ", activation codes", slot.selection.kernel, wrong / static_cast<double>(actual.size()), 0};
}

LayerCheck check_router(const std::string& module, const Routing& routing, const Bench& device, const Bench& host) {
  constexpr int kColumns = 64;
  const Expected expected(host.mix(routing, kBatchSizes.back(), kColumns), kColumns);
  double error = 0;
  for (const int size : kBatchSizes) {
    const std::vector<float> actual = device.mix(routing, size, kColumns);
    for (size_t row = 0; row < size; ++row) error = std::max(error, expected.error(row, &actual[row * kColumns]));
  }
  return {module + ", choices", "routing", error, 1e-4};
}

}  // namespace

std::vector<LayerCheck> check_layers(const Recording& recording, const Platform& platform, BackendOptions options,
                                     const KernelLoader& loader) {
  uint64_t total = 0;
  for (const auto& [slot, rows] : recording.linears) total += slot.selection.bytes;
  options.limits.rows =
      recording.routers.empty() || platform.device == Device::kCpu ? kBatchSizes.back() : kLargestExpertBatch;
  options.limits.context = kBenchContext;
  // Both must get the same weights, even if they are random.
  options.dummy_weights = false;
  const Bench device(platform, options, recording);
  options.bf16_queries = platform.activation_type() == Element::kBF16;
  const Bench host({.name = "the host"}, options, recording);

  std::vector<LayerCheck> checks;
  checks.reserve(recording.attentions.size() + recording.linears.size());
  ProgressBar progress("Checking layers", 2);
  uint64_t done = 0;
  for (const Recorded<AttentionSlot>& recorded : recording.attentions)
    checks.push_back(check(recorded, device, host, loader));
  for (const Recorded<LinearSlot>& recorded : recording.linears) {
    checks.push_back(check(recorded, device, host, loader));
    if (recorded.slot.role == LinearSlot::Role::kExperts && recorded.slot.grouped.problem().scheme.activations)
      checks.push_back(check_codes(recorded, device, host));
    progress.update(done += recorded.slot.selection.bytes, total);
  }
  for (const auto& [module, routing] : recording.routers) checks.push_back(check_router(module, routing, device, host));
  for (const OpSlot& slot : recording.ops) {
    checks.push_back({fmt::format("{}, {}", slot.module, slot.problem.op->name()), slot.selection.kernel,
                      op_error(slot, platform, options.arithmetic, loader), slot.selection.tolerance});
  }
  sort_worst_first(checks);
  return checks;
}

void sort_worst_first(std::vector<LayerCheck>& checks) {
  std::ranges::stable_sort(checks, std::greater<>(),
                           [](const LayerCheck& one) { return one.error == 0 ? 0 : one.error / one.tolerance; });
}

}  // namespace nybble
