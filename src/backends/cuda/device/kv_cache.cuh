#pragma once

#include "backends/cuda/device/primitives.cuh"

namespace nybble::cuda {

// One KV head of a sequence's page number `index`: kPageTokens keys, and then as many values.
NYBBLE_DEVICE uint16_t* page_at(const AttentionArgs& args, const SequenceSpan& span, int index, int kv_head) {
  const size_t page = args.step.pages[span.page_table(args.kv_kind) + index];
  return args.cache + (page * args.shape.kv_heads + kv_head) * 2 * kPageTokens * args.channels;
}

NYBBLE_DEVICE uint16_t* query_at(const AttentionArgs& args, int row, int head) {
  return args.queries + (static_cast<size_t>(row) * args.shape.heads + head) * args.channels;
}

NYBBLE_DEVICE int first_visible(const AttentionArgs& args, int position) {
  return args.shape.window == 0 ? 0 : max(0, position + 1 - args.shape.window);
}

}  // namespace nybble::cuda
