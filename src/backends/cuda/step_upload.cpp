#include "backends/cuda/step_upload.h"

#include <algorithm>
#include <limits>

#include "backends/gpu/step_writer.h"

namespace nybble::cuda {
namespace {

constexpr size_t kAlignment = 16;
constexpr size_t kArrays = 19;
constexpr int kFewKeys = 3072;

size_t step_bytes(const StepLimits& limits) {
  return gpu::common_step_bytes(limits) + (sizeof(SamplingRow) + sizeof(int32_t)) * limits.outputs +
         (3 * sizeof(int32_t) + sizeof(RopePosition) + sizeof(QueryTile) + sizeof(DeltaChunk)) * limits.rows +
         (sizeof(SequenceSpan) + sizeof(DeltaRun) + sizeof(int32_t)) * limits.sequences + kArrays * kAlignment;
}

}  // namespace

StepUpload::StepUpload(const StepLimits& limits)
    : drafts_(limits.drafts),
      device_(step_bytes(limits)),
      staging_{allocate_pinned(device_.size()), allocate_pinned(device_.size())} {
  sequence_of_row_.reserve(limits.rows);
  tiles_.reserve(limits.rows);
  rope_positions_.reserve(limits.rows);
  delta_.chunks.reserve(limits.rows);
  delta_.runs.reserve(limits.sequences);
}

void StepUpload::send(const Step& step, int32_t* delivered, Context& context) {
  const Queue& queue = context.queue;
  sequence_of_row_.clear();
  tiles_.clear();
  // Drafts are few and see many keys, like single tokens. Only the kernels that split keys freely can take them apart.
  const int max_alone = queue.batch_invariant ? 1 : 1 + drafts_;
  const auto is_prompt = [&](const SequenceSpan& span) { return span.rows > (span.open_keys > 0 ? 1 : max_alone); };
  context.spans = step.sequences;
  context.prompts.clear();
  int64_t keys = 0;
  for (int index = 0; index < std::ssize(step.sequences); ++index) {
    const SequenceSpan& span = step.sequences[index];
    sequence_of_row_.insert(sequence_of_row_.end(), span.rows, index);
    keys += span.context();
    if (is_prompt(span)) context.prompts.push_back(span);
  }
  // A new sequence may take over a page that another fills in this very step.
  const auto starts_page = [](const SequenceSpan& span) {
    return span.first_position > 0 && span.first_position % kPageTokens == 0;
  };
  const auto ends_page = [](const SequenceSpan& span) { return span.context() % kPageTokens == 0; };
  context.has_lone_tokens =
      std::ssize(step.sequences) == step.rows() &&
      (std::ranges::none_of(step.sequences, starts_page) || std::ranges::none_of(step.sequences, ends_page));
  context.has_few_keys = keys <= kFewKeys;
  // The longest sequences start first, and of each the last rows, which see the most keys.
  std::ranges::sort(context.prompts, std::greater(), &SequenceSpan::rows);
  for (const SequenceSpan& span : context.prompts) {
    for (int tile = ceil_div(span.rows, kQueryTileRows); tile-- > 0;)
      tiles_.push_back({sequence_of_row_[span.first_row], tile * kQueryTileRows});
  }
  const int query_tiles = std::ssize(tiles_);
  for (int index = 0; index < std::ssize(step.sequences); ++index) {
    const SequenceSpan& span = step.sequences[index];
    for (int row = 0; row < span.rows && !is_prompt(span); ++row) tiles_.push_back({index, row});
  }

  gpu::StepWriter writer({static_cast<std::byte*>(staging_[sent_++ % 2].get()), device_.size()});
  const auto place = [&]<typename T>(const std::vector<T>& array, size_t alignment = kAlignment) {
    return reinterpret_cast<T*>(device_.as<std::byte>() + writer.add<T>(array, alignment));
  };
  // The arrays of changing length come last. Masks and seen tokens follow the pages, where the sampler finds them
  // through the offsets in its rows.
  DeviceStep sent{.rows = step.rows(),
                  .outputs = step.outputs(),
                  .query_tiles = query_tiles,
                  .decoding = static_cast<int>(tiles_.size()) - query_tiles,
                  .penalizes = step.adjusts(),
                  .filters = step.filters(),
                  .reports = step.reports(),
                  .sampling = place(step.sampling),
                  .sequences = place(step.sequences),
                  .tokens = place(step.tokens),
                  .sequence_of_row = place(sequence_of_row_),
                  .tiles = place(tiles_)};
  delivery_ = reinterpret_cast<int32_t**>(device_.as<std::byte>() + writer.add<int32_t*>({&delivered, 1}, kAlignment));
  if (!step.rope_positions.empty() || std::ranges::any_of(step.sequences, &SequenceSpan::rope_shift)) {
    rope_positions_.clear();
    for (int row = 0; row < step.rows(); ++row)
      rope_positions_.push_back(step.rope_position(step.sequences[sequence_of_row_[row]], row));
    sent.rope_positions = reinterpret_cast<const int32_t*>(place(rope_positions_));
  }
  context.portable_step.fill(step);
  int32_t* words = place(context.portable_step.words());
  context.portable_words = words;
  // Chunks round otherwise than single tokens do.
  const int max_stepped_rows =
      queue.batch_invariant ? std::numeric_limits<int>::max() : std::max(kMaxSteppedRows, 1 + drafts_);
  delta_.cut(step, max_stepped_rows);
  context.delta_step = {.sequences = static_cast<int>(step.sequences.size()),
                        .max_stepped_rows = max_stepped_rows,
                        .chunk_count = static_cast<int>(delta_.chunks.size()),
                        .run_count = static_cast<int>(delta_.runs.size()),
                        .spans = sent.sequences,
                        .loaded_slots = place(step.loaded_slots),
                        .stored_slots = place(step.stored_slots),
                        .chunks = place(delta_.chunks),
                        .runs = place(delta_.runs)};
  sent.pages = place(step.pages);
  checks_ = {place(step.checks), static_cast<int>(step.checks.size()), words, device_.as<SamplingRow>()};
  sent.masks = device_.as<uint32_t>();
  sent.seen = device_.as<SeenToken>();
  const auto mask_offset = static_cast<int>(place(step.masks) - sent.masks);
  const auto offset = static_cast<int>(place(step.seen, sizeof(SeenToken)) - sent.seen);
  const std::span<std::byte> staged = writer.written();
  for (SamplingRow& row : std::span(reinterpret_cast<SamplingRow*>(staged.data()), step.sampling.size())) {
    row.seen = {row.seen.begin + offset, row.seen.end + offset};
    if (row.mask >= 0) row.mask += mask_offset;
    if (row.listed >= 0) row.listed += mask_offset;
  }
  check(cudaMemcpyAsync(device_.as<void>(), staged.data(), staged.size(), cudaMemcpyHostToDevice, queue.stream));
  context.step = sent;
}

}  // namespace nybble::cuda
