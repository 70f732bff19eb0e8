#pragma once

// The pictures and sounds of a Sequence, and what they mean for a step: where it may end, which rows get an encoder's
// embeddings, and the positions of M-RoPE. The scheduler calls these.

#include <memory>
#include <span>

#include "media/encoder_input.h"
#include "ops/step.h"

namespace nybble {

// An input's digest, under its request's salt.
using MediaKey = std::array<uint64_t, 2>;

// An input on its way through an encoder, which all sequences that wait for it share.
struct Encoding {
  MediaKey key;
  std::shared_ptr<const EncoderInput> input;
  std::shared_ptr<const Embeddings> embeddings;  // null until it is through
};

struct SequenceMedia {
  Range positions;
  std::shared_ptr<const EncoderInput> input;
  MediaKey key{};
  int shift_after = 0;                 // SequenceSpan::rope_shift of the text that follows
  std::shared_ptr<Encoding> encoding;  // while its rows are near
};

std::vector<SequenceMedia> media_of_sequence(std::span<const MediaSpan> spans, uint64_t cache_salt);

// For a chunk of so many rows from `first`, which overlaps `media`: the count that it must have instead. Rows that
// attend both ways start a chunk, and are never cut. It may grow to `most` for them, and is 0 if even that is too few.
int rows_with_whole_media(std::span<const SequenceMedia> media, int first, int rows, int most);

// For the span that is being added to the step. Lets go of the embeddings that the span finishes.
void add_media_rows(std::span<SequenceMedia> media, SequenceSpan& span, Step& step);
// For each span in turn, once the step is planned. `media` are all those of its sequence.
void add_rope_positions(std::span<const SequenceMedia> media, const SequenceSpan& span, Step& step);

}  // namespace nybble
