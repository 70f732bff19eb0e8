#include "tools/verify/op_checks.h"

#include <algorithm>
#include <cmath>

#include "backends/registry/registry.h"
#include "ops/lora.h"

namespace nybble {
namespace {

constexpr int kOpSlots = 8;
constexpr StepLimits kOpLimits = {.rows = 256, .sequences = 4, .outputs = 256, .context = 512};
constexpr int kMargin = 8;  // columns on each side of the output, which must stay as they are

struct StateUse {
  int first_position;
  int rows;
  int32_t loaded;
  std::vector<std::pair<int, int32_t>> stored;  // after which of its rows, and where
};

Step step_of(const std::vector<StateUse>& sequences) {
  Step step;
  for (const auto& [first_position, rows, loaded, stored] : sequences) {
    const int first_row = step.rows();
    step.sequences.push_back({first_row, rows, first_position});
    step.tokens.resize(first_row + rows);
    step.loaded_slots.push_back(loaded);
    step.stored_slots.resize(step.rows(), -1);
    for (const auto& [row, slot] : stored) step.stored_slots[first_row + row] = slot;
  }
  for (int row = step.rows(); row-- > 0;) step.output_rows.push_back(row);
  step.sampling.resize(step.rows());
  return step;
}

// Snapshots in the middle of a chunk, drafts, work in place, and two sequences that start from one snapshot.
std::vector<Step> steps_to_check() {
  return {
      step_of({{0, 139, -1, {{63, 5}, {95, 6}, {138, 0}}}, {0, 1, -1, {{0, 3}}}, {0, 2, -1, {{0, 1}, {1, 2}}}}),
      step_of(
          {{96, 70, 6, {{69, 4}}}, {1, 3, 1, {{0, 1}, {1, 7}, {2, 2}}}, {96, 1, 6, {{0, 3}}}, {139, 5, 0, {{4, 0}}}}),
      step_of({{64, 1, 5, {{0, 6}}}, {3, 1, 7, {{0, 7}}}, {166, 1, 4, {{0, 4}}}, {144, 1, 0, {{0, 0}}}})};
}

// For an op with a cache: three sequences that grow, on pages that are out of order. The third starts on the first's
// pages, in the step that fills them. Then two have a step each to themselves, and all go on from there.
std::vector<Step> paged_steps_to_check(int kv_kind) {
  const std::vector<std::vector<int32_t>> tables = {{6, 2, 7, 0, 4}, {5}, {6, 3, 1}};
  std::vector<Step> steps = {step_of({{0, 139, -1}, {0, 1, -1}, {32, 2, -1}}),
                             step_of({{139, 5, -1}, {1, 3, -1}, {34, 40, -1}}),
                             step_of({{144, 1, -1}, {4, 1, -1}, {74, 1, -1}}),
                             step_of({{145, 2, -1}}),
                             step_of({{147, 1, -1}}),
                             step_of({{75, 14, -1}}),
                             step_of({{148, 1, -1}, {5, 1, -1}, {89, 3, -1}})};
  const std::vector<size_t> first_tables = {0, 0, 0, 0, 0, 2, 0};
  for (size_t number = 0; number < steps.size(); ++number) {
    Step& step = steps[number];
    size_t index = first_tables[number];
    for (SequenceSpan& span : step.sequences) {
      const std::vector<int32_t>& table = tables[index++];
      span.first_page = static_cast<int32_t>(step.pages.size());
      step.pages.resize(span.page_table(kv_kind), -1);
      step.pages.insert(step.pages.end(), table.begin(), table.begin() + ceil_div(span.context(), kPageTokens));
    }
  }
  return steps;
}

// The slots have different ranks, and every fourth sequence has no adapter.
void give_adapters(const LoraLayer& layer, Step& step) {
  for (size_t index = 0; index < step.sequences.size(); ++index) {
    const int slot = static_cast<int>(index) % layer.slots;
    step.adapters.push_back(index == 3 ? AdapterUse{} : AdapterUse{slot, slot == 1 ? 1 : layer.rank});
  }
}

// From -spread to spread, and exact in bf16.
std::vector<float> values_to_check(size_t count, uint64_t key, float spread = 2) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i)
    values[i] = round_to_bf16((static_cast<float>(random_bits(key, i) >> 40) * 0x1p-23F - 1) * spread);
  return values;
}

// The rows of all steps with their margins, which are NaN.
std::vector<float> run_steps(Backend& backend, OpKernel& kernel, const OpProblem& problem) {
  const auto allocate = [&](const OperandShape& shape, int more, int rows_each = 1) {
    return backend.allocate(shape.is_fp32 ? Element::kF32 : backend.activation_type(), rows_each * kOpLimits.rows,
                            shape.columns + more);
  };
  const int inputs_a_row = problem.op->inputs_a_row();
  std::vector<Matrix> inputs;
  inputs.reserve(problem.inputs.size());
  for (const OperandShape& shape : problem.inputs) inputs.push_back(allocate(shape, 0, inputs_a_row));
  const auto* lora = dynamic_cast<const LoraOp*>(problem.op.get());
  if (lora != nullptr) {
    const int rows = lora->layer->slots * lora->slot_rows();
    inputs.back() = backend.allocate(backend.activation_type(), rows, inputs.back().columns);
    backend.upload(values_to_check(size_t{1} * rows * inputs.back().columns, 0), inputs.back());
  }
  const Matrix frame = allocate(problem.output, 2 * kMargin);
  const Matrix output = frame.slice({kMargin, frame.columns - kMargin});
  const bool is_paged = problem.op->cached_columns() > 0;
  if (is_paged || problem.op->state_floats() > 0) kernel.allocate_state(kOpSlots);

  std::vector<float> all;
  uint64_t key = 0;
  for (Step& step : is_paged ? paged_steps_to_check(problem.op->kv_kind()) : steps_to_check()) {
    const size_t rows = step.rows();
    if (lora != nullptr) give_adapters(*lora->layer, step);
    for (size_t i = 0; i < inputs.size() - (lora != nullptr ? 1 : 0); ++i)
      backend.upload(values_to_check(rows * inputs_a_row * inputs[i].columns, ++key, problem.inputs[i].spread),
                     inputs[i]);
    std::vector<float> values(rows * frame.columns, NAN);
    backend.upload(values, frame);
    // LoRA leaves the rows without an adapter as they are.
    if (problem.op->accumulates() || lora != nullptr)
      backend.upload(values_to_check(rows * output.columns, ++key), output);
    backend.start_step(step, [&] { kernel.apply({inputs, output, step.rows()}); });
    backend.finish_step();
    backend.download(frame, values);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

}  // namespace

double op_error(const OpSlot& slot, const Platform& platform, const Arithmetic& arithmetic,
                const KernelLoader& loader) {
  BackendOptions options{.threads = 2, .arithmetic = arithmetic, .limits = kOpLimits, .replays_steps = false};
  if (const auto* lora = dynamic_cast<const LoraOp*>(slot.problem.op.get()))
    options.limits.adapters = lora->layer->slots;
  const std::unique_ptr<Backend> device = create_backend(platform, options);
  const std::unique_ptr<Backend> host = create_backend({.name = "the host"}, options);
  const std::vector<float> actual = run_steps(*device, *loader.op(*device, slot), slot.problem);
  const std::vector<float> expected = run_steps(*host, *host->load_portable(slot.problem), slot.problem);

  const size_t columns = slot.problem.output.columns + 2 * kMargin;
  double worst = 0;
  for (size_t first = 0; first < actual.size(); first += columns) {
    double apart = 0;
    double length = 0;
    for (size_t i = first; i < first + columns; ++i) {
      const bool is_margin = i < first + kMargin || i >= first + columns - kMargin;
      if (is_margin != std::isnan(actual[i]) || is_margin != std::isnan(expected[i])) return INFINITY;
      apart += is_margin ? 0 : std::pow(double{actual[i]} - expected[i], 2);
      length += is_margin ? 0 : std::pow(double{expected[i]}, 2);
    }
    if (apart > 0) worst = std::max(worst, std::sqrt(apart / length));
  }
  return worst;
}

}  // namespace nybble
