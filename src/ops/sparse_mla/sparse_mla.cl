// Block (x, y) attends for four heads of row x, over tiles of the chosen keys with a running softmax. For the scores a
// thread has one key of the tile, whose channels pass through shared memory a few at a time so that reads of the cache
// are contiguous. For the weighted sum it has three channels of every key. The latency of those reads bounds it.

enum { kSparseThreads = 256, kSparseHeads = 4, kSparseRun = 16, kSparseChannels = 3 };

PORTABLE_KERNEL(sparse_mla) {
  REDUCTION_SCRATCH(scratch);
  SHARED float keys[kSparseThreads][kSparseRun + 1];  // the padding puts rows on different banks
  SHARED float queries[kSparseHeads][kSparseRun];
  SHARED float weights[kSparseThreads][kSparseHeads];
  SHARED float highest[kSparseHeads];
  SHARED int cache_rows[kSparseThreads];
  const int row = BLOCK_X;
  const int dim = args.cached_columns;
  const int heads = args.ints[0];
  const int is_listed = args.ints[1];
  const int window = args.ints[2];
  const int has_sinks = args.ints[3];
  const int continues = args.ints[4];
  const int is_unfinished = args.ints[5];
  const Tensor so_far = is_listed ? INPUT(2) : INPUT(1);
  const Tensor own_entry = args.inputs == 4 ? INPUT(3) : (args.inputs == 3 ? INPUT(2) : INPUT(1));
  const int first_head = BLOCK_Y * kSparseHeads;
  const int table = PAGE_TABLE(SEQUENCE_OF_ROW(row));
  const int position = POSITION_OF_ROW(row);
  const int existing = (position + 1) / args.entry_tokens;
  const int last_row = existing > 0 ? CACHE_ROW(table, existing * args.entry_tokens - 1) : 0;
  for (int i = THREAD; args.fills_cache && IS_CACHED(position) && i < dim; i += kSparseThreads)
    store(CACHE, last_row, i, load(own_entry, row, i));

  // A sink, or the output so far, is a first term of weight 1.
  float sums[kSparseHeads][kSparseChannels];
  float totals[kSparseHeads];  // of this thread's keys
  float shifts[kSparseHeads];
  EACH (h, kSparseHeads) {
    const int head = min(first_head + h, heads - 1);
    EACH (k, kSparseChannels)
      sums[h][k] = continues ? load(so_far, row, head * (dim + 1) + min(k * kSparseThreads + THREAD, dim - 1)) : 0;
    totals[h] = (has_sinks || continues) && THREAD == 0 ? 1 : 0;
    shifts[h] = continues ? load(so_far, row, head * (dim + 1) + dim) : (has_sinks ? constants[head] : -1e30f);
  }
  const int unlisted = window > 0 ? min(existing, window) : existing;
  const int listed = args.fills_cache ? 0 : (is_listed ? INPUT(1).columns : unlisted);
  for (int first = 0; first < listed; first += kSparseThreads) {
    const int index = first + THREAD;
    const float entry = index >= listed ? -1 : (is_listed ? load(INPUT(1), row, index) : existing - listed + index);
    const bool is_seen = entry >= 0 && entry < existing;
    // An entry that is left out gets the last key, and no weight.
    cache_rows[THREAD] = is_seen ? CACHE_ROW(table, ((int)entry + 1) * args.entry_tokens - 1) : last_row;
    const int passes = group_sum(is_seen ? 1.0f : 0.0f, scratch) > 0 ? 1 : 0;
    BARRIER();

    float scores[kSparseHeads];
    EACH (h, kSparseHeads) scores[h] = 0;
    for (int start = 0; start < passes * dim; start += kSparseRun) {
      const int lane = THREAD % kSparseRun;
      const int channel = min(start + lane, dim - 1);
      EACH (k, kSparseRun) {
        const int key = k * (kSparseThreads / kSparseRun) + THREAD / kSparseRun;
        keys[key][lane] = load(CACHE, cache_rows[key], channel);
      }
      if (THREAD < kSparseHeads * kSparseRun) {
        const int head = min(first_head + THREAD / kSparseRun, heads - 1);
        queries[THREAD / kSparseRun][lane] = start + lane < dim ? load(INPUT(0), row, head * dim + channel) : 0;
      }
      BARRIER();
      EACH (i, kSparseRun) {
        EACH (h, kSparseHeads) scores[h] = fma(keys[THREAD][i], queries[h][i], scores[h]);
      }
      BARRIER();
    }
    EACH (h, kSparseHeads) weights[THREAD][h] = is_seen ? scores[h] * args.floats[0] : -1e30f;
    BARRIER();
    if (THREAD < kSparseHeads) {
      float most = -1e30f;
      for (int key = 0; key < kSparseThreads; ++key) most = fmax(most, weights[key][THREAD]);
      highest[THREAD] = most;
    }
    BARRIER();
    EACH (h, kSparseHeads) {
      const float shift = fmax(shifts[h], highest[h]);
      const float kept = exp(shifts[h] - shift);
      const float weight = is_seen ? exp(weights[THREAD][h] - shift) : 0;
      shifts[h] = shift;
      weights[THREAD][h] = weight;
      totals[h] = fma(totals[h], kept, weight);
      EACH (k, kSparseChannels) sums[h][k] *= kept;
    }
    BARRIER();

    const int count = passes * min(listed - first, (int)kSparseThreads);
    for (int start = 0; start < count; start += 8) {
      EACH (j, 8) {
        EACH (k, kSparseChannels) {
          const float value = load(CACHE, cache_rows[start + j], min(k * kSparseThreads + THREAD, dim - 1));
          EACH (h, kSparseHeads) sums[h][k] = fma(weights[start + j][h], value, sums[h][k]);
        }
      }
    }
    BARRIER();
  }

  EACH (h, kSparseHeads) {
    const float total = group_sum(totals[h], scratch);
    const int start = (first_head + h) * (dim + is_unfinished);
    const bool is_stored = !args.fills_cache && first_head + h < heads;
    EACH (k, kSparseChannels) {
      const int channel = k * kSparseThreads + THREAD;
      if (is_stored && channel < dim) store(OUTPUT, row, start + channel, total == 0 ? 0 : sums[h][k] / total);
    }
    if (is_stored && is_unfinished && THREAD == 0) store(OUTPUT, row, start + dim, shifts[h] + log(total));
  }
}
