// Block (x, y) runs head y of sequence x, token after token. The columns of the state do not depend on each other, so
// each thread keeps one in its registers, padded with zeros. A tile of tokens goes to shared memory first, with their
// decays and the lengths of their q and k. The latency of a token's two passes over the column bounds it.

enum { kKimiMaxDim = 128, kKimiTile = 8, kKimiSums = 4 };

PORTABLE_KERNEL(kimi_delta_rule) {
  // Row 2t is the q of token t, and row 2t + 1 its k. The padding puts rows on different banks.
  SHARED float tile[2 * kKimiTile][kKimiMaxDim + 4];
  SHARED float decays[kKimiTile][kKimiMaxDim];
  SHARED float inverse_lengths[2 * kKimiTile];
  const int heads = args.ints[0];
  const int dim = args.ints[1];
  const int head = BLOCK_Y;
  const bool is_active = THREAD < dim;
  const int column = head * dim + (is_active ? THREAD : 0);
  const int place = head * dim * dim + THREAD;
  const int loaded = LOADED_SLOT(BLOCK_X);
  const int end = FIRST_ROW(BLOCK_X) + ROW_COUNT(BLOCK_X);

  // A pointer walks the column, since a compiler would keep all its offsets in registers too.
  float own[kKimiMaxDim];
  EACH (i, kKimiMaxDim) own[i] = 0;
  if (is_active && loaded >= 0) {
    GLOBAL const float* from = STATE(loaded) + place;
    EACH (i, kKimiMaxDim) {
      if (i < dim) own[i] = *from;
      from += dim;
    }
  }

  for (int first = FIRST_ROW(BLOCK_X); first < end; first += kKimiTile) {
    const int count = min(end - first, (int)kKimiTile);
    for (int token = 0; token < count; ++token) {
      const float gate = load(INPUT(1), first + token, column) + constants[heads + column];
      tile[2 * token][THREAD] = is_active ? load(INPUT(0), first + token, column) : 0;
      tile[2 * token + 1][THREAD] = is_active ? load(INPUT(0), first + token, heads * dim + column) : 0;
      decays[token][THREAD] = exp(args.floats[0] * sigmoid(constants[head] * gate));
    }
    BARRIER();
    if (THREAD < 2 * count) {
      float squares = args.floats[1];
      for (int i = 0; i < dim; ++i) squares = fma(tile[THREAD][i], tile[THREAD][i], squares);
      inverse_lengths[THREAD] = 1 / sqrt(THREAD % 2 == 0 ? squares * dim : squares);
    }
    BARRIER();

    for (int token = 0; is_active && token < count; ++token) {
      const int row = first + token;
      const int q = 2 * token;
      const int k = q + 1;
      const float v = load(INPUT(0), row, 2 * heads * dim + column);
      const float beta = sigmoid(load(INPUT(2), row, head));
      float sums[kKimiSums] = {0, 0, 0, 0};
      EACH (i, kKimiMaxDim) {
        own[i] *= decays[token][i];
        sums[i % kKimiSums] = fma(own[i], tile[k][i], sums[i % kKimiSums]);
      }
      const float change =
          beta * (v - (sums[0] + sums[1] + (sums[2] + sums[3])) * inverse_lengths[k]) * inverse_lengths[k];

      EACH (i, kKimiSums) sums[i] = 0;
      EACH (i, kKimiMaxDim) {
        own[i] = fma(tile[k][i], change, own[i]);
        sums[i % kKimiSums] = fma(own[i], tile[q][i], sums[i % kKimiSums]);
      }
      store(OUTPUT, row, column, (sums[0] + sums[1] + (sums[2] + sums[3])) * inverse_lengths[q]);
      const int stored = STORED_SLOT(row);
      if (stored >= 0) {
        GLOBAL float* to = STATE(stored) + place;
        EACH (i, kKimiMaxDim) {
          if (i < dim) *to = own[i];
          to += dim;
        }
      }
    }
    BARRIER();
  }
}
