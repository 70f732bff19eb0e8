#pragma once

// The parts of a Step that kernels read. They stand apart from it so that GPU code need not see the host's lists.

#include <cstdint>

#include "ops/attention.h"

namespace nybble {

// One sequence's consecutive rows in a step: a prefill chunk, or a decode token and its drafts.
struct SequenceSpan {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_position = 0;
  int32_t first_page = 0;  // in Step::pages, where its page tables stand one kind of KV after another
  // What RoPE adds to these positions. Under M-RoPE a picture takes fewer of its positions than it has tokens.
  int32_t rope_shift = 0;
  // In layers that attend both ways, every row sees the keys before this position, which is context() at most.
  int32_t open_keys = 0;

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

inline constexpr int kMaxDrafts = 32;

}  // namespace nybble
