#include "engine/sequence_media.h"

#include <algorithm>

namespace nybble {

std::vector<SequenceMedia> media_of_sequence(std::span<const MediaSpan> spans, uint64_t cache_salt) {
  std::vector<SequenceMedia> all;
  int shift = 0;
  for (const auto& [position, input] : spans) {
    if (input->use.has_grid_positions)
      shift += std::max(input->grid_width, input->tokens / input->grid_width) - input->tokens;
    all.push_back({{position, position + input->tokens},
                   input,
                   {input->digest[0], input->digest[1] ^ mix_bits(cache_salt)},
                   shift});
  }
  return all;
}

int rows_with_whole_media(std::span<const SequenceMedia> media, int first, int rows, int most) {
  for (const SequenceMedia& one : media) {
    if (!one.input->use.attends_both_ways) continue;
    if (one.positions.begin > first) return std::min(rows, one.positions.begin - first);
    if (one.positions.end - first > most) return 0;
    rows = std::max(rows, one.positions.end - first);
  }
  return rows;
}

void add_media_rows(std::span<SequenceMedia> media, SequenceSpan& span, Step& step) {
  for (SequenceMedia& one : media) {
    const int first = std::max(one.positions.begin, span.first_position);
    const int first_row = span.first_row + first - span.first_position;
    const int count = std::min(one.positions.end, span.context()) - first;
    step.media.push_back({{first_row, first_row + count}, first - one.positions.begin, one.encoding->embeddings});
    const MediaRowUse& use = one.input->use;
    if (use.token) std::fill_n(step.tokens.begin() + first_row, count, *use.token);
    if (use.attends_both_ways) span.open_keys = one.positions.end;
    if (one.positions.end <= span.context()) one.encoding.reset();
  }
}

void add_rope_positions(std::span<const SequenceMedia> media, const SequenceSpan& span, Step& step) {
  auto next = media.begin();
  for (int position = span.first_position; position < span.context(); ++position) {
    while (next != media.end() && next->positions.end <= position) ++next;
    const int shift = next == media.begin() ? 0 : std::prev(next)->shift_after;
    RopePosition own = {position + shift, position + shift, position + shift};
    if (next != media.end() && position >= next->positions.begin && next->input->use.has_grid_positions) {
      const int start = next->positions.begin + shift;
      const int index = position - next->positions.begin;
      own = {start, start + index / next->input->grid_width, start + index % next->input->grid_width};
    }
    step.rope_positions.insert(step.rope_positions.end(), own.begin(), own.end());
  }
}

}  // namespace nybble
