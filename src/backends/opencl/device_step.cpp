#include "backends/opencl/device_step.h"

#include <algorithm>

#include "base/error.h"

namespace nybble::opencl {
namespace {

static_assert(sizeof(SeenToken) == 3 * sizeof(int32_t), "sampling.cl has its twin");

size_t step_bytes(const StepLimits& limits) {
  return sizeof(RowPlace) * limits.rows + sizeof(Draw) * limits.outputs +
         sizeof(int32_t) * gpu::PortableStep::max_words(limits) + sizeof(int32_t) * limits.pages() +
         sizeof(SeenToken) * limits.seen() + sizeof(uint32_t) * limits.masks();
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

class WordWriter {
 public:
  explicit WordWriter(std::span<std::byte> memory) : memory_(memory) {}

  int place() const { return static_cast<int>(used_ / sizeof(int32_t)); }
  std::span<const std::byte> written() const { return memory_.first(used_); }

  // Returns where they start.
  template <typename T>
  int add(std::span<const T> values) {
    if (used_ + values.size_bytes() > memory_.size())
      fail("a step is larger than the limits that the GPU was set up for");
    const int first = place();
    std::ranges::copy(std::as_bytes(values), memory_.data() + std::exchange(used_, used_ + values.size_bytes()));
    return first;
  }
  template <typename T>
  void add_one(const T& value) {
    add<T>({&value, 1});
  }

 private:
  std::span<std::byte> memory_;
  size_t used_ = 0;
};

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

  WordWriter writer(staging_[sent_++ % 2]);
  portable.fill(step);
  writer.add<int32_t>(portable.words());
  places.rows = writer.place();
  for (const SequenceSpan& span : step.sequences) {
    longest_context = std::max(longest_context, span.context());
    for (int row = 0; row < span.rows; ++row) {
      writer.add_one(RowPlace{step.tokens[span.first_row + row], span.first_position + row, span.first_page,
                              span.page_table(1) - span.first_page});
    }
  }
  places.draws = writer.place();
  for (const SamplingRow& row : step.sampling) writer.add_one(draw_of(row));
  places.pages = writer.add<int32_t>(step.pages);
  places.seen = writer.add<SeenToken>(step.seen);
  places.masks = writer.add<uint32_t>(step.masks);
  queue_.start_write(words, writer.written());
}

}  // namespace nybble::opencl
