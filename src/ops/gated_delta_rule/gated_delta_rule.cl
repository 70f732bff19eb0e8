// Block (x, y, z) runs value head y of sequence x, token after token. The columns of the state do not depend on each
// other, so each thread keeps one in its registers, padded with zeros, and blocks z share them out. A tile of tokens
// goes to shared memory first, with the lengths of its q and k and its gates. The latency of a token's two passes over
// the column bounds it.

enum { kDeltaMaxKeys = 128, kDeltaTile = 8, kDeltaSums = 4 };

PORTABLE_KERNEL(gated_delta_rule) {
  // Row 2t is the q of token t, and row 2t + 1 its k. The padding puts rows on different banks.
  SHARED float tile[2 * kDeltaTile][kDeltaMaxKeys + 4];
  SHARED float inverse_lengths[2 * kDeltaTile];
  SHARED float gates[2 * kDeltaTile];  // beta, and the decay
  const int key_heads = args.ints[0];
  const int value_heads = args.ints[1];
  const int keys = args.ints[2];
  const int values = args.ints[3];
  const int head = BLOCK_Y;
  const int key_head = head / (value_heads / key_heads);
  const bool is_active = BLOCK_Z * THREADS + THREAD < values;
  const int column = is_active ? BLOCK_Z * THREADS + THREAD : 0;
  const int place = head * keys * values + column;
  const int loaded = LOADED_SLOT(BLOCK_X);
  const int end = FIRST_ROW(BLOCK_X) + ROW_COUNT(BLOCK_X);

  // A pointer walks the column, since a compiler would keep all its offsets in registers too.
  float own[kDeltaMaxKeys];
  EACH (i, kDeltaMaxKeys) own[i] = 0;
  if (is_active && loaded >= 0) {
    GLOBAL const float* from = STATE(loaded) + place;
    EACH (i, kDeltaMaxKeys) {
      if (i < keys) own[i] = *from;
      from += values;
    }
  }

  for (int first = FIRST_ROW(BLOCK_X); first < end; first += kDeltaTile) {
    const int count = min(end - first, (int)kDeltaTile);
    for (int index = THREAD; index < 2 * count * kDeltaMaxKeys; index += THREADS) {
      const int line = index / kDeltaMaxKeys;
      const int i = index % kDeltaMaxKeys;
      tile[line][i] = i < keys ? load(INPUT(0), first + line / 2, (line % 2 * key_heads + key_head) * keys + i) : 0;
    }
    BARRIER();
    if (THREAD < 2 * count) {
      float squares = args.floats[0];
      for (int i = 0; i < keys; ++i) squares = fma(tile[THREAD][i], tile[THREAD][i], squares);
      inverse_lengths[THREAD] = 1 / sqrt(THREAD % 2 == 0 ? squares * keys : squares);
      const float gate = load(INPUT(1), first + THREAD / 2, THREAD % 2 * value_heads + head);
      const float time = gate + constants[value_heads + head];
      const float softplus = fmax(time, 0.0f) + log1p(exp(-fabs(time)));
      gates[THREAD] = THREAD % 2 == 0 ? sigmoid(gate) : exp(-constants[head] * softplus);
    }
    BARRIER();

    for (int token = 0; is_active && token < count; ++token) {
      const int row = first + token;
      const int q = 2 * token;
      const int k = q + 1;
      const float decay = gates[k];
      float sums[kDeltaSums] = {0, 0, 0, 0};
      EACH (i, kDeltaMaxKeys) sums[i % kDeltaSums] = fma(own[i], tile[k][i], sums[i % kDeltaSums]);
      const float recalled = (sums[0] + sums[1] + (sums[2] + sums[3])) * inverse_lengths[k];
      const float v = load(INPUT(0), row, 2 * key_heads * keys + head * values + column);
      const float change = gates[q] * fma(-decay, recalled, v) * inverse_lengths[k];

      EACH (i, kDeltaSums) sums[i] = 0;
      EACH (i, kDeltaMaxKeys) {
        own[i] = fma(tile[k][i], change, decay * own[i]);
        sums[i % kDeltaSums] = fma(own[i], tile[q][i], sums[i % kDeltaSums]);
      }
      store(OUTPUT, row, head * values + column, (sums[0] + sums[1] + (sums[2] + sums[3])) * inverse_lengths[q]);
      const int stored = STORED_SLOT(row);
      if (stored >= 0) {
        GLOBAL float* to = STATE(stored) + place;
        EACH (i, kDeltaMaxKeys) {
          if (i < keys) *to = own[i];
          to += values;
        }
      }
    }
    BARRIER();
  }
}
