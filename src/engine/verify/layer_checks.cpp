#include "engine/verify/layer_checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/registry/registry.h"
#include "base/progress.h"

namespace nybble {
namespace {

// Every regime of every linear kernel has one of these.
constexpr std::array kBatchSizes = {1, 4, 8, 16, 64, 200};
// Attention reads a prompt in two chunks, and then decodes across the border of a page.
constexpr std::array kAttentionSteps = {100, 154, 1, 1, 1, 1};
constexpr int kContext = std::accumulate(kAttentionSteps.begin(), kAttentionSteps.end(), 0);

// `count` rows of `values`, from row `first` on and round again.
std::vector<float> cycled(const std::vector<float>& values, size_t columns, int first, int count) {
  std::vector<float> rows;
  for (int row = first; row < first + count; ++row) {
    const float* from = &values[row % (values.size() / columns) * columns];
    rows.insert(rows.end(), from, from + columns);
  }
  return rows;
}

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

// A back end, with room for the input and the output of any layer.
class Bench {
 public:
  Bench(const Platform& platform, const BackendOptions& options, int widest)
      : backend_(create_backend(platform, options)),
        input_(backend_->allocate(Element::kF32, options.limits.rows, widest)),
        output_(backend_->allocate(Element::kF32, options.limits.rows, widest)) {}

  Backend& backend() const { return *backend_; }

  std::vector<float> run(Linear& kernel, const LinearLayer& layer, const std::vector<float>& rows) const {
    const int count = static_cast<int>(rows.size()) / layer.problem.inputs;
    const bool adds = layer.problem.epilogue == Epilogue::kAccumulate;
    const Matrix input = shaped(input_, layer.norm.has_value(), layer.problem.inputs);
    const Matrix output = shaped(output_, true, layer.problem.output_columns());
    std::vector<float> results(size_t{1} * count * output.columns, adds ? 0 : NAN);
    backend_->upload(rows, input);
    backend_->upload(results, output);
    kernel.apply(input, output, count);
    backend_->download(output, results);
    return results;
  }

  std::vector<float> run(Attention& kernel, const AttentionLayer& layer, const std::vector<float>& rows) const {
    const AttentionProblem& shape = layer.problem;
    const Matrix qkv = shaped(input_, false, (shape.heads + 2 * shape.kv_heads) * shape.head_dim);
    const Matrix output = shaped(output_, false, shape.heads * shape.head_dim);
    std::vector<float> results(size_t{kContext} * output.columns, NAN);
    kernel.allocate_cache(ceil_div(kContext, kPageTokens));
    int position = 0;
    for (const int count : kAttentionSteps) {
      Step step{std::vector<int32_t>(count), {{.rows = count, .first_position = position}}};
      const int pages = ceil_div(position + count, kPageTokens);
      for (int i = 0; i < (layer.kv_kind + 1) * pages; ++i) step.pages.push_back(i % pages);
      const std::span<float> own =
          std::span(results).subspan(size_t{1} * position * output.columns, size_t{1} * count * output.columns);
      backend_->upload(cycled(rows, qkv.columns, position, count), qkv);
      backend_->upload(own, output);
      backend_->start_step(step, [&] { kernel.apply(qkv, output); });
      backend_->finish_step();
      backend_->download(output, own);
      position += count;
    }
    return results;
  }

 private:
  Matrix shaped(const Matrix& room, bool wide, int columns) const {
    return {room.data, wide ? Element::kF32 : backend_->activation_type(), columns, round_up(columns, kRowAlignment)};
  }

  std::unique_ptr<Backend> backend_;
  Matrix input_;
  Matrix output_;
};

// "model.layers.0.mlp.gate_proj+up_proj"
std::string name_of(const LinearSlot& slot) {
  std::string name = slot.modules.front();
  for (size_t i = 1; i < slot.modules.size(); ++i)
    name.append("+").append(slot.modules[i], slot.modules[i].rfind('.') + 1);
  return name;
}

LayerCheck check(const Recorded<LinearSlot>& recorded, const Bench& device, const Bench& host,
                 const KernelLoader& loader) {
  const auto& [slot, rows] = recorded;
  const LinearLayer& layer = slot.layer;
  const int columns = layer.problem.output_columns();
  const Expected expected(host.run(*host.backend().load_linear(kEmulation, layer), layer, rows), columns);
  const std::unique_ptr<Linear> kernel = loader.linear(device.backend(), slot);
  std::vector<double> errors(kRecordedLinearRows);
  for (const int size : kBatchSizes) {
    for (int first = 0; first < kRecordedLinearRows; first += size) {
      const std::vector<float> actual = device.run(*kernel, layer, cycled(rows, layer.problem.inputs, first, size));
      for (size_t row = 0; row < size; ++row) {
        const size_t source = (first + row) % kRecordedLinearRows;
        errors[source] = std::max(errors[source], expected.error(source, &actual[row * columns]));
      }
    }
  }
  // The last bit of a norm or a rotation can flip a code, and dynamic integers have a tie in every row.
  const std::optional<ActivationRounding>& rounding = layer.problem.scheme.activations;
  double tolerance = slot.selection.tolerance;
  if (rounding && (layer.norm || !layer.problem.scheme.transform.empty())) {
    const bool ties = is_integer(rounding->element) && rounding->rule == ScaleRule::kAbsMax;
    tolerance += ties ? 2.0 / middle_code(rounding->element) : 0.004;
  }
  const double gating = layer.problem.epilogue == Epilogue::kGated ? 2 : 1;
  return {name_of(slot), slot.selection.kernel, overall(errors), gating * tolerance};
}

LayerCheck check(const Recorded<AttentionSlot>& recorded, const Bench& device, const Bench& host,
                 const KernelLoader& loader) {
  const auto& [slot, rows] = recorded;
  const int columns = slot.layer.problem.heads * slot.layer.problem.head_dim;
  const Expected expected(host.run(*host.backend().load_attention(kEmulation, slot.layer), slot.layer, rows), columns);
  const std::vector<float> actual = device.run(*loader.attention(device.backend(), slot), slot.layer, rows);
  std::vector<double> errors(kContext);
  for (size_t row = 0; row < kContext; ++row) errors[row] = expected.error(row, &actual[row * columns]);
  return {slot.module, slot.selection.kernel, overall(errors), slot.selection.tolerance};
}

}  // namespace

std::vector<LayerCheck> check_layers(const Recording& recording, const Platform& platform, BackendOptions options,
                                     const KernelLoader& loader) {
  int widest = 0;
  uint64_t total = 0;
  for (const auto& [slot, rows] : recording.linears) {
    widest = std::max({widest, slot.layer.problem.inputs, slot.layer.problem.outputs});
    total += slot.selection.bytes;
  }
  for (const auto& [slot, rows] : recording.attentions) {
    widest =
        std::max(widest, (slot.layer.problem.heads + 2 * slot.layer.problem.kv_heads) * slot.layer.problem.head_dim);
  }
  options.limits.rows = kBatchSizes.back();
  options.limits.context = kContext;
  // Both must get the same weights, even if they are random.
  options.dummy_weights = false;
  const Bench device(platform, options, widest);
  options.bf16_queries = platform.device != Device::kCpu;
  const Bench host({.name = "the host"}, options, widest);

  std::vector<LayerCheck> checks;
  checks.reserve(recording.attentions.size() + recording.linears.size());
  ProgressBar progress("Checking layers", 2);
  uint64_t done = 0;
  for (const Recorded<AttentionSlot>& recorded : recording.attentions)
    checks.push_back(check(recorded, device, host, loader));
  for (const Recorded<LinearSlot>& recorded : recording.linears) {
    checks.push_back(check(recorded, device, host, loader));
    progress.update(done += recorded.slot.selection.bytes, total);
  }
  std::ranges::stable_sort(checks, std::greater<>(), [](const LayerCheck& one) { return one.error / one.tolerance; });
  return checks;
}

}  // namespace nybble
