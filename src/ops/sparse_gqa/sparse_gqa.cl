// Block (x, y) attends for head y of row x, over tiles of the chosen tokens with a running softmax. A thread scores one
// key of the tile, and then sums one channel of all its values. The latency of its reads bounds it.

enum { kGqaThreads = 256 };

PORTABLE_KERNEL(sparse_gqa) {
  SHARED float scores[kGqaThreads];
  SHARED int cache_rows[kGqaThreads];  // -1 for a token that is left out
  const int row = BLOCK_X;
  const int dim = args.ints[0];
  const int first_key = BLOCK_Y / args.ints[1] * dim;
  const int table = PAGE_TABLE(SEQUENCE_OF_ROW(row));
  const int position = POSITION_OF_ROW(row);
  for (int i = THREAD; args.fills_cache && i < args.cached_columns; i += kGqaThreads)
    store(CACHE, CACHE_ROW(table, position), i, load(INPUT(2), row, i));

  const int listed = args.fills_cache ? 0 : INPUT(1).columns;
  float highest = -1e30f;
  float total = 0;
  float sum = 0;
  for (int first = 0; first < listed; first += kGqaThreads) {
    const float token = first + THREAD < listed ? load(INPUT(1), row, first + THREAD) : -1.0f;
    const int cache_row = token >= 0 && token < position + 1 ? CACHE_ROW(table, (int)token) : -1;
    float score = 0;
    for (int i = 0; cache_row >= 0 && i < dim; ++i)
      score = fma(load(CACHE, cache_row, first_key + i), load(INPUT(0), row, BLOCK_Y * dim + i), score);
    scores[THREAD] = score * args.floats[0];
    cache_rows[THREAD] = cache_row;
    BARRIER();
    for (int key = 0; THREAD < dim && key < kGqaThreads; ++key) {
      if (cache_rows[key] < 0) continue;
      const float kept = exp(fmin(highest - scores[key], 0.0f));
      highest = fmax(highest, scores[key]);
      const float weight = exp(scores[key] - highest);
      total = fma(total, kept, weight);
      sum = fma(sum, kept, weight * load(CACHE, cache_rows[key], args.cached_columns / 2 + first_key + THREAD));
    }
    BARRIER();
  }
  if (!args.fills_cache && THREAD < dim) store(OUTPUT, row, BLOCK_Y * dim + THREAD, total == 0 ? 0 : sum / total);
}
