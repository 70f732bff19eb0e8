// A block chooses for one row. It walks the context in tiles, in which a thread scores one key that it holds in
// registers against queries in shared memory. The tile joins the best so far, which stand in the order of their
// positions. If they are then too many, a search over the bits of a score finds the lowest that stays, and the rest
// close up. One block's arithmetic bounds it, so a lone sequence with a long context leaves most of a GPU idle.

enum {
  kIndexThreads = 256,
  kIndexMaxDim = 128,
  kIndexHeads = 16,  // in shared memory at a time
  kIndexEach = 9,    // candidates of a thread: 2048 and a tile, in all
};

// As choice_key() on the host: floats as numbers above 0, with NaN highest.
DEVICE_FUNCTION unsigned index_order(float score) {
  union {
    float value;
    unsigned bits;
  } both;
  both.value = score == 0 ? 0.0f : score;
  if (score != score) return 0xFFFFFFFFu;
  return both.bits >> 31 == 0 ? both.bits | 0x80000000u : ~both.bits;
}

PORTABLE_KERNEL(indexer) {
  REDUCTION_SCRATCH(scratch);
  SHARED float queries[kIndexHeads][kIndexMaxDim];
  SHARED unsigned scores[kIndexEach * kIndexThreads];
  SHARED int positions[kIndexEach * kIndexThreads];
  SHARED int counts[kIndexThreads];  // of a thread's candidates above the threshold, and in the high half equal to it
  const int row = BLOCK_X;
  const int dim = args.cached_columns;
  const int heads = INPUT(1).columns;
  const int each = args.ints[0];
  const int wanted = OUTPUT.columns / each;
  const int table = PAGE_TABLE(SEQUENCE_OF_ROW(row));
  const int tokens = POSITION_OF_ROW(row) + 1;
  const int seen = tokens / args.entry_tokens;
  if (args.fills_cache && IS_CACHED(tokens - 1) && THREAD < dim)
    store(CACHE, CACHE_ROW(table, tokens - 1), THREAD, load(INPUT(2), row, THREAD));

  const int scored = args.fills_cache || seen <= wanted ? 0 : seen;
  int held = 0;
  for (int first = 0; first < scored; first += kIndexThreads) {
    const int position = min(first + THREAD, seen - 1);
    const int cache_row = CACHE_ROW(table, (position + 1) * args.entry_tokens - 1);
    float key[kIndexMaxDim];
    EACH (i, kIndexMaxDim) key[i] = i < dim ? load(CACHE, cache_row, i) : 0;
    float score = 0;
    for (int first_head = 0; first_head < heads; first_head += kIndexHeads) {
      const int count = min(heads - first_head, (int)kIndexHeads);
      for (int index = THREAD; index < count * kIndexMaxDim; index += kIndexThreads) {
        const int head = index / kIndexMaxDim;
        const int i = index % kIndexMaxDim;
        queries[head][i] = i < dim ? load(INPUT(0), row, (first_head + head) * dim + i) : 0;
      }
      BARRIER();
      for (int head = 0; head < count; ++head) {
        float sums[4] = {0, 0, 0, 0};
        EACH (i, kIndexMaxDim) sums[i % 4] = fma(key[i], queries[head][i], sums[i % 4]);
        const float product = sums[0] + sums[1] + (sums[2] + sums[3]);
        score = fma(load(INPUT(1), row, first_head + head), product < 0 ? 0 : product, score);
      }
      BARRIER();
    }
    scores[held + THREAD] = index_order(score);
    positions[held + THREAD] = position;
    held += min(seen - first, (int)kIndexThreads);
    BARRIER();

    unsigned own_scores[kIndexEach];
    int own_positions[kIndexEach];
    EACH (k, kIndexEach) {
      const int index = THREAD * kIndexEach + k;
      own_scores[k] = index < held ? scores[index] : 0;
      own_positions[k] = index < held ? positions[index] : 0;
    }
    // The highest score that `wanted` candidates reach. While all of them stay, it is 0, which none has.
    unsigned threshold = 0;
    for (int bit = held > wanted ? 31 : -1; bit >= 0; --bit) {
      const unsigned tried = threshold | 1u << bit;
      float reaching = 0;
      EACH (k, kIndexEach) reaching += own_scores[k] >= tried ? 1 : 0;
      if (group_sum(reaching, scratch) >= wanted) threshold = tried;
    }
    int own_counts = 0;
    EACH (k, kIndexEach) own_counts += own_scores[k] > threshold ? 1 : (own_scores[k] == threshold ? 1 << 16 : 0);
    counts[THREAD] = own_counts;
    BARRIER();
    int before = 0;
    int all = 0;
    for (int other = 0; other < kIndexThreads; ++other) {
      before += other < THREAD ? counts[other] : 0;
      all += counts[other];
    }
    held = min(held, wanted);
    const int equals_kept = held - (all & 0xFFFF);
    int equals = before >> 16;
    int place = (before & 0xFFFF) + min(equals, equals_kept);
    EACH (k, kIndexEach) {
      const bool is_equal = own_scores[k] == threshold;
      if (own_scores[k] > threshold || (is_equal && equals < equals_kept)) {
        scores[place] = own_scores[k];
        positions[place++] = own_positions[k];
      }
      equals += is_equal ? 1 : 0;
    }
    BARRIER();
  }
  for (int i = THREAD; !args.fills_cache && i < OUTPUT.columns; i += kIndexThreads) {
    const int place = i / each;
    const int entry = place == wanted ? seen : (scored > 0 ? positions[place] : (place < seen ? place : -1));
    const int listed = entry * each + i % each;
    store(OUTPUT, row, i, (float)(listed < 0 || listed >= tokens ? -1 : listed));
  }
}
