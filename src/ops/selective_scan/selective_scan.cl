// Block (x, y, z) runs 16 channels of head y of sequence x, token after token. No entry of the state depends on
// another, so a thread keeps 16 entries of one channel in its registers, padded with zeros, and eight threads cover the
// channel. Their terms of the output meet in shared memory, once for a tile of tokens, so no barrier stands between two
// tokens. Reading and writing the state bounds a decode step, and three operations for each entry bound a prompt.

enum {
  kScanChannels = 16,
  kScanParts = 8,
  kScanEntries = 16,
  kScanThreads = kScanChannels * kScanParts,  // and the most entries of a channel
  kScanTile = 16,
  kScanOutputs = kScanTile / kScanParts,  // of a tile, for each thread
};

PORTABLE_KERNEL(selective_scan) {
  SHARED float b_tile[kScanTile][kScanThreads];
  SHARED float c_tile[kScanTile][kScanThreads];
  SHARED float terms[kScanTile][kScanThreads];
  SHARED float timed_inputs[kScanTile][kScanChannels];
  SHARED float decays[kScanTile];
  SHARED int stored_slots[kScanTile];
  const int heads = args.ints[0];
  const int width = args.ints[1];
  const int groups = args.ints[2];
  const int entries = args.ints[3];
  const int head = BLOCK_Y;
  const int lane = THREAD % kScanChannels;
  const int part = THREAD / kScanChannels;
  const int channel = min(BLOCK_Z * kScanChannels + lane, width - 1);
  const bool is_active = BLOCK_Z * kScanChannels + lane < width;
  const int column = head * width + channel;
  const int b_column = heads * width + head / (heads / groups) * entries + min(THREAD, entries - 1);
  const int first_entry = part * kScanEntries;
  const int own_entries = is_active ? entries - first_entry : 0;
  const int place = (head * entries + first_entry) * width + channel;
  const int loaded = LOADED_SLOT(BLOCK_X);
  const int end = FIRST_ROW(BLOCK_X) + ROW_COUNT(BLOCK_X);

  float own[kScanEntries];
  EACH (i, kScanEntries) own[i] = loaded >= 0 && i < own_entries ? STATE(loaded)[place + i * width] : 0;

  for (int first = FIRST_ROW(BLOCK_X); first < end; first += kScanTile) {
    const int count = min(end - first, (int)kScanTile);
    // Past the end, the last row is read again, so that no branch keeps the loads from overlapping.
    EACH (token, kScanTile) {
      const int row = min(first + token, end - 1);
      const float b = load(INPUT(0), row, b_column);
      const float c = load(INPUT(0), row, b_column + groups * entries);
      b_tile[token][THREAD] = THREAD < entries ? b : 0;
      c_tile[token][THREAD] = THREAD < entries ? c : 0;
    }
    // A thread prepares the same tokens of its channel whose outputs it later writes.
    float skipped[kScanOutputs];
    float gates[kScanOutputs];
    EACH (k, kScanOutputs) {
      const int token = k * kScanParts + part;
      const int row = min(first + token, end - 1);
      const float x = load(INPUT(0), row, column);
      const float raw = load(INPUT(1), row, head) + constants[3 * head + 1];
      const float softplus = fmax(raw, 0.0f) + log1p(exp(-fabs(raw)));
      // Both comparisons keep NaN.
      const float time =
          softplus < args.floats[0] ? args.floats[0] : (softplus > args.floats[1] ? args.floats[1] : softplus);
      skipped[k] = constants[3 * head + 2] * x;
      gates[k] = silu(load(INPUT(2), row, column));
      timed_inputs[token][lane] = time * x;
      if (lane == 0) {
        decays[token] = exp(-constants[3 * head] * time);
        stored_slots[token] = STORED_SLOT(row);
      }
    }
    BARRIER();

    for (int token = 0; token < count; ++token) {
      const float decay = decays[token];
      const float input = timed_inputs[token][lane];
      float sums[2] = {0, 0};
      EACH (i, kScanEntries) {
        own[i] = fma(b_tile[token][first_entry + i], input, decay * own[i]);
        sums[i % 2] = fma(own[i], c_tile[token][first_entry + i], sums[i % 2]);
      }
      terms[token][THREAD] = sums[0] + sums[1];
      const int stored = stored_slots[token];
      if (stored >= 0) {
        EACH (i, kScanEntries) {
          if (i < own_entries) STATE(stored)[place + i * width] = own[i];
        }
      }
    }
    BARRIER();

    // The next tile writes `terms` only after its own first barrier.
    EACH (k, kScanOutputs) {
      const int token = k * kScanParts + part;
      if (is_active && token < count) {
        float sum = skipped[k];
        EACH (i, kScanParts) sum += terms[token][i * kScanChannels + lane];
        store(OUTPUT, first + token, column, sum * gates[k]);
      }
    }
  }
}
