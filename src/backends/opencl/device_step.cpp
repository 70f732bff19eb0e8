#include "backends/opencl/device_step.h"

#include <algorithm>

#include "backends/gpu/step_writer.h"

namespace nybble::opencl {
namespace {

static_assert(sizeof(SeenToken) == 3 * sizeof(int32_t) && sizeof(DraftCheck) == 6 * sizeof(int32_t),
              "sampling.cl has their twins");

size_t step_bytes(const StepLimits& limits) {
  return gpu::common_step_bytes(limits) + sizeof(RowPlace) * limits.rows + sizeof(int32_t) * (limits.rows + 1) +
         sizeof(Draw) * limits.outputs;
}

Draw draw_of(const SamplingRow& row) {
  return {row.temperature,
          row.min_p,
          row.top_k,
          row.top_p,
          row.repetition_penalty,
          row.presence_penalty,
          row.frequency_penalty,
          row.seen.begin,
          row.seen.end,
          static_cast<unsigned>(row.noise_key),
          static_cast<unsigned>(row.noise_key >> 32),
          row.mask,
          row.logprobs,
          row.target,
          row.listed};
}

}  // namespace

DeviceStep::DeviceStep(Queue& queue, const StepLimits& limits)
    : words(queue.allocate(step_bytes(limits))),
      portable(limits),
      queue_(queue),
      staging_{queue.allocate_pinned(words.bytes), queue.allocate_pinned(words.bytes)} {}

void DeviceStep::send(const Step& step) {
  rows = step.rows();
  outputs = step.outputs();
  adjusts = step.adjusts();
  filters = step.filters();
  reports = step.reports();
  longest_context = 0;

  gpu::StepWriter writer(staging_[sent_++ % 2]);
  const auto next_word = [&] { return static_cast<int>(writer.written().size() / sizeof(int32_t)); };
  const auto add_one = [&]<typename T>(const T& value) { writer.add<T>({&value, 1}); };
  portable.fill(step);
  writer.add<int32_t>(portable.words());
  places.rows = next_word();
  for (const SequenceSpan& span : step.sequences) {
    longest_context = std::max(longest_context, span.context());
    for (int row = 0; row < span.rows; ++row) {
      const auto [time, line, column] = step.rope_position(span, span.first_row + row);
      add_one(RowPlace{step.tokens[span.first_row + row], span.first_position + row, span.first_page,
                       span.page_table(1) - span.first_page, span.open_keys, time, line, column});
    }
  }
  places.starts = next_word();
  places.sequences = static_cast<int>(step.sequences.size());
  for (const SequenceSpan& span : step.sequences) add_one(span.first_row);
  add_one(rows);
  places.draws = next_word();
  for (const SamplingRow& row : step.sampling) add_one(draw_of(row));
  places.pages = next_word();
  writer.add<int32_t>(step.pages);
  places.seen = next_word();
  writer.add<SeenToken>(step.seen);
  checks = static_cast<int>(step.checks.size());
  checks_at = next_word();
  writer.add<DraftCheck>(step.checks);
  places.masks = next_word();
  writer.add<uint32_t>(step.masks);
  queue_.start_write(words, writer.written());
}

}  // namespace nybble::opencl
