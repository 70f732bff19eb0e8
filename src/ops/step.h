#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/attention.h"
#include "ops/sampling.h"

namespace nybble {

// One sequence's consecutive rows in a step: a prefill chunk, or a decode token and its drafts.
struct SequenceSpan {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_position = 0;
  int32_t first_page = 0;  // in Step::pages, where its page tables stand one kind of KV after another

  NYBBLE_SHARED int context() const { return first_position + rows; }
  // Entry p of the table is the page of positions from p * kPageTokens. Pages that no query can see are -1.
  NYBBLE_SHARED int page_table(int kv_kind) const { return first_page + kv_kind * ceil_div(context(), kPageTokens); }
};

// Stands in Step::tokens for what the step before sampled as its output number `output`, so that a step can be
// planned before that token has left the device.
NYBBLE_SHARED constexpr int32_t token_sampled_before(int output) { return -1 - output; }

// The token that an entry of Step::tokens means. A failed sample reads as token 0; its request is ended anyway.
NYBBLE_SHARED int32_t resolve_token(int32_t entry, const int32_t* sampled_before) {
  const int32_t token = entry >= 0 ? entry : sampled_before[-1 - entry];
  return token < 0 ? 0 : token;
}

// Which layers a step runs through.
enum class Pass : uint8_t {
  kMain,
  kFollow,    // the drafter's, for the rows of the main pass before it
  kContinue,  // the drafter's, with a row for each output of its last pass
};

inline constexpr int kMostDrafts = 32;

// A ragged batch over paged KV.
struct Step {
  Pass pass = Pass::kMain;
  std::vector<int32_t> tokens;  // one a row
  std::vector<SequenceSpan> sequences;
  std::vector<int32_t> pages;
  std::vector<int32_t> output_rows;   // ascending; the rows that get logits and a sampled token
  std::vector<SamplingRow> sampling;  // one an output
  std::vector<SeenToken> seen;
  std::vector<uint32_t> masks;  // and the lists of tokens to score

  int rows() const { return static_cast<int>(tokens.size()); }
  int outputs() const { return static_cast<int>(output_rows.size()); }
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
    [](auto&... lists) { (lists.clear(), ...); }(tokens, sequences, pages, output_rows, sampling, seen, masks);
  }
};

// The most that any step will hold, so that nothing need be allocated inside one.
struct StepLimits {
  int rows = 1;
  int sequences = 1;
  int outputs = 1;
  int context = 1;
  int kv_kinds = 1;
  int vocabulary = 1;
  int drafts = 0;  // after a decode token

  int mask_words() const { return ceil_div(vocabulary, 32); }
  // Entries of Step::pages, and of Step::masks.
  size_t pages() const { return size_t{1} * sequences * kv_kinds * ceil_div(context, kPageTokens); }
  size_t masks() const {
    return std::min<size_t>(outputs, size_t{1} * sequences * (1 + drafts)) * (mask_words() + kMostLogprobs);
  }
  // Entries of Step::seen. Sequences wait their turn in the rare step that would need more.
  size_t seen() const { return std::min<size_t>(size_t{1} * sequences * vocabulary, std::max(vocabulary, 1 << 21)); }
};

}  // namespace nybble
