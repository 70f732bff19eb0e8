// A thread pools one channel, with a running softmax. The latency of its reads bounds it.

PORTABLE_KERNEL(gated_pool) {
  const int group = args.ints[0];
  const int overlaps = args.ints[1];
  const int width = args.cached_columns / 2;
  const int row = BLOCK_X;
  const int channel = BLOCK_Y * THREADS + THREAD;
  const int table = PAGE_TABLE(SEQUENCE_OF_ROW(row));
  const int end = POSITION_OF_ROW(row) + 1;
  if (args.fills_cache) {
    for (int i = THREAD; i < 2 * width; i += THREADS)
      store(CACHE, CACHE_ROW(table, end - 1), i, load(INPUT(0), row, i));
  } else if (channel < OUTPUT.columns) {
    float highest = -1e30f;
    float total = 0;
    float sum = 0;
    const int first = end % group == 0 ? max(0, end - (1 + overlaps) * group) : end;
    for (int position = first; position < end; ++position) {
      const int column = channel + (overlaps && position >= end - group ? OUTPUT.columns : 0);
      const int cache_row = CACHE_ROW(table, position);
      const float gate = load(CACHE, cache_row, width + column) + constants[position % group * width + column];
      const float kept = exp(fmin(highest - gate, 0.0f));
      highest = fmax(highest, gate);
      const float weight = exp(gate - highest);
      total = fma(total, kept, weight);
      sum = fma(sum, kept, weight * load(CACHE, cache_row, column));
    }
    store(OUTPUT, row, channel, first == end ? 0 : sum / total);
  }
}
