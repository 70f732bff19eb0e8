#pragma once

// What the scheduler hands a back end: the rows of one forward pass, and where their state lies.

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ops/draft_check.h"
#include "ops/sampling.h"
#include "ops/sequence_span.h"

namespace nybble {

// Which layers a step runs through.
enum class Pass : uint8_t {
  kMain,
  kFollow,    // the drafter's, for the rows of the main pass before it
  kContinue,  // the drafter's, with a row for each output of its last pass
};

// Time, line and column. They are equal for text.
using RopePosition = std::array<int32_t, 3>;

// The outputs of an encoder for one input, each with a dense row for each token.
struct Embeddings {
  int tokens = 0;
  std::vector<std::vector<float>> outputs;

  std::span<const float> rows(size_t output, int first, int count) const {
    const size_t width = outputs[output].size() / tokens;
    return std::span(outputs[output]).subspan(width * first, width * count);
  }
};

// Rows of a step that stand for a picture or a sound.
struct MediaRows {
  Range rows;
  int first = 0;  // of the embeddings' rows
  std::shared_ptr<const Embeddings> embeddings;
};

// Where a sequence's LoRA adapter lies on the device.
struct AdapterUse {
  int32_t slot = -1;  // or none
  int32_t rank = 0;
};

// A ragged batch over paged KV.
struct Step {
  Pass pass = Pass::kMain;
  std::vector<int32_t> tokens;  // one a row
  std::vector<SequenceSpan> sequences;
  std::vector<int32_t> pages;
  std::vector<int32_t> output_rows;   // ascending; the rows that get logits and a sampled token
  std::vector<SamplingRow> sampling;  // one an output
  std::vector<SeenToken> seen;        // no two rows share an entry, since a GPU writes over them
  std::vector<uint32_t> masks;        // and the lists of tokens to score
  std::vector<DraftCheck> checks;
  // For a model with recurrent layers, and otherwise empty. A sequence starts from the state in its loaded slot, or
  // from zeros if that is -1. The state after a row goes to that row's stored slot, unless that is -1. A sequence may
  // store into the slot that it loads, but into none that another one loads.
  std::vector<int32_t> loaded_slots;  // one a sequence
  std::vector<int32_t> stored_slots;  // one a row
  std::vector<AdapterUse> adapters;   // one a sequence; those past its end have none
  // A step with either of these is never replayed.
  std::vector<MediaRows> media;
  std::vector<int32_t> rope_positions;  // three a row, in place of what the spans say; mostly empty

  int rows() const { return static_cast<int>(tokens.size()); }
  int outputs() const { return static_cast<int>(output_rows.size()); }
  RopePosition rope_position(const SequenceSpan& span, int row) const {
    if (!rope_positions.empty())
      return {rope_positions[3 * row], rope_positions[3 * row + 1], rope_positions[3 * row + 2]};
    const int32_t position = span.first_position + span.rope_shift + row - span.first_row;
    return {position, position, position};
  }
  // Which of the sampler's stages any output needs.
  bool adjusts() const {
    return !seen.empty() || std::ranges::any_of(sampling, [](const SamplingRow& row) { return row.mask >= 0; });
  }
  bool filters() const { return std::ranges::any_of(sampling, &SamplingRow::filters); }
  bool reports() const {
    return std::ranges::any_of(sampling, [](const SamplingRow& row) { return row.logprobs >= 0; });
  }
  // Keeps the memory.
  void clear() {
    [](auto&... lists) { (lists.clear(), ...); }(tokens, sequences, pages, output_rows, sampling, seen, masks, checks,
                                                 loaded_slots, stored_slots, adapters, media, rope_positions);
  }
};

// Puts in what the step before sampled, wherever the tokens and the checks name that.
inline void settle(Step& step, std::span<const int32_t> sampled_before) {
  for (int32_t& token : step.tokens) token = resolve_token(token, sampled_before.data());
  int rejected = -1;
  for (const DraftCheck& check : step.checks) {
    if (sampled_before[check.sampled] != check.draft) rejected = check.output;
    if (check.output == rejected) continue;
    ++step.output_rows[check.output];
    step.sampling[check.output].noise_key = check.noise_key;
  }
  step.checks.clear();
}

// The most that any step will hold, so that nothing need be allocated inside one.
struct StepLimits {
  int rows = 1;
  int sequences = 1;
  int outputs = 1;
  int context = 1;
  int kv_kinds = 1;
  int vocabulary = 1;
  int drafts = 0;    // after a decode token
  int adapters = 0;  // slots for LoRA

  int mask_words() const { return ceil_div(vocabulary, 32); }
  // Enough for one whole context, or for all the new rows of a step.
  int prompt_pages() const { return ceil_div(context, kPageTokens) + ceil_div(rows, kPageTokens); }
  // Entries of Step::pages, and of Step::masks.
  size_t pages() const { return size_t{1} * sequences * kv_kinds * ceil_div(context, kPageTokens); }
  size_t masks() const {
    return std::min<size_t>(outputs, size_t{1} * sequences * (1 + drafts)) * (mask_words() + kMaxLogprobs);
  }
  // Entries of Step::seen. Sequences wait their turn in the rare step that would need more.
  size_t seen() const {
    return std::min<size_t>(size_t{1} * sequences * (vocabulary + 1), std::max(vocabulary + 1, 1 << 21));
  }
};

}  // namespace nybble
