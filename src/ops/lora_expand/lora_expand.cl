// Block x takes a tile, as in lora_shrink.cl, and block y adds to 256 columns of one part. It goes through the ranks 16
// at a time: some threads add up the shrink's terms, and all then multiply those by their columns' weights.
//
// The latency of memory bounds it in decode, so the old outputs and the weights are asked for first, without a branch.

enum {
  kExpandThreads = 128,
  kExpandRows = 4,
  kExpandWords = 3 + kExpandRows,  // of a tile
  kExpandRanks = 16,
  kExpandColumns = 2,  // of a thread
};

#ifdef __CUDACC__
// The table is bf16 here.
DEVICE_FUNCTION void expand_weights(Tensor table, int row, int first, float* values) {
  const uint4* from = static_cast<const uint4*>(table.data) + (static_cast<size_t>(row) * table.stride + first) / 8;
  EACH (half, 2) {
    const uint4 run = from[half];
    const unsigned words[] = {run.x, run.y, run.z, run.w};
    EACH (i, 8) values[8 * half + i] = __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000U);
  }
}

// load() from the word that holds the value. Its branch on the type would have each load wait for the last.
DEVICE_FUNCTION float expand_old(Tensor tensor, int row, int column) {
  const char* place = static_cast<const char*>(tensor.data) +
                      (static_cast<size_t>(row) * tensor.stride + column) * (tensor.is_bf16 ? 2 : 4);
  const int skipped = reinterpret_cast<size_t>(place) % 4;
  const unsigned word = *reinterpret_cast<const unsigned*>(place - skipped);
  return __uint_as_float(tensor.is_bf16 ? word >> 8 * skipped << 16 : word);
}
#else
DEVICE_FUNCTION void expand_weights(Tensor table, int row, int first, float* values) {
  EACH (i, kExpandRanks) values[i] = load(table, row, first + i);
}
DEVICE_FUNCTION float expand_old(Tensor tensor, int row, int column) { return load(tensor, row, column); }
#endif

PORTABLE_KERNEL(lora_expand) {
  SHARED float shrunk[kExpandRows * kExpandRanks];
  const int all_sums = args.ints[2];
  const int tile =
      (args.ints[0] > 0 ? args.sequences_at - kExpandWords * args.ints[0] : args.rows) + kExpandWords * BLOCK_X;
  const int first_weights = step[tile] * OUTPUT.columns;
  const int rank = step[tile + 1];
  const int count = step[tile + 2];
  const int summed_row = step[tile + 3 + THREAD / kExpandRanks % kExpandRows];
  const int first_sum = (int)constants[3 * BLOCK_Y] * args.ints[1] + THREAD % kExpandRanks;
  const int first_column = (int)constants[3 * BLOCK_Y + 1] + THREAD;
  const int end = (int)constants[3 * BLOCK_Y + 2];
  int rows[kExpandRows];
  int columns[kExpandColumns];
  EACH (r, kExpandRows) rows[r] = step[tile + 3 + r];
  EACH (c, kExpandColumns) columns[c] = min(first_column + c * kExpandThreads, end - 1);

  float outputs[kExpandColumns][kExpandRows] = {{0}};
  for (int first = 0; first < rank; first += kExpandRanks) {
    float weights[kExpandColumns][kExpandRanks];
    EACH (c, kExpandColumns) expand_weights(INPUT(1), first_weights + columns[c], first, weights[c]);
    if (first == 0) {
      EACH (c, kExpandColumns) {
        EACH (r, kExpandRows) outputs[c][r] = expand_old(OUTPUT, rows[r], columns[c]);
      }
    }
    if (THREAD < kExpandRows * kExpandRanks) {
      float sum = 0;
      float squares = 0;
      for (int term = 0; term < args.ints[3]; ++term) {
        sum += load(INPUT(0), summed_row, term * (all_sums + 1) + first_sum + first);
        squares += load(INPUT(0), summed_row, term * (all_sums + 1) + all_sums);
      }
      shrunk[THREAD] = sum / sqrt(fabs(squares) * args.floats[0] + args.floats[1]);
    }
    BARRIER();
    EACH (r, kExpandRows) {
      EACH (i, kExpandRanks) {
        EACH (c, kExpandColumns) outputs[c][r] = fma(shrunk[r * kExpandRanks + i], weights[c][i], outputs[c][r]);
      }
    }
    BARRIER();
  }
  // A spare tile has no rows.
  EACH (c, kExpandColumns) {
    EACH (r, kExpandRows) {
      if (r < count && first_column + c * kExpandThreads < end) store(OUTPUT, rows[r], columns[c], outputs[c][r]);
    }
  }
}
