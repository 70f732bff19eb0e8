// Block x takes a tile: up to four rows with one adapter, whose weights it then reads once. Block (y, z) makes four
// sums of each row over term z of the inputs, and a row's are added in one order whatever shares its tile.
//
// In decode the latency of memory bounds it, so a thread starts its loads before it uses any, 16 bytes at a time and
// with no branch between them. In a prompt the multiplies do.

enum {
  kShrinkThreads = 128,
  kShrinkRows = 4,
  kShrinkWords = 3 + kShrinkRows,  // of a tile
  kShrinkRun = 8,                  // values of one load
  kShrinkRuns = 2,                 // of a thread, which make a term of 2,048 inputs
  kShrinkRanks = 4,
  kShrinkSums = kShrinkRanks + 1,  // with the squares
};

// From a column that is a multiple of the run. The type is a constant wherever this is inlined.
DEVICE_FUNCTION void shrink_load(Tensor tensor, int is_bf16, int row, int column, float* values) {
#ifdef __CUDACC__
  const uint4* from =
      static_cast<const uint4*>(tensor.data) + (static_cast<size_t>(row) * tensor.stride + column) / (is_bf16 ? 8 : 4);
  const uint4 low = from[0];
  const uint4 high = from[is_bf16 ? 0 : 1];
  const unsigned words[kShrinkRun] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  EACH (i, kShrinkRun)
    values[i] = __uint_as_float(is_bf16 ? (i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000U) : words[i]);
#else
  EACH (i, kShrinkRun) values[i] = load(tensor, row, column + i);
#endif
}

// A thread's runs start at `start`, and a block's worth of runs apart. One past the end reads the first instead.
DEVICE_FUNCTION int shrink_column(int start, int run, int columns) {
  const int first = start + run * kShrinkThreads * kShrinkRun;
  return first < columns ? first : 0;
}

// One thread's share of the sums.
DEVICE_FUNCTION void shrink_runs(Tensor input, int is_bf16, const int* rows, int start,
                                 float a[kShrinkRuns][kShrinkRanks][kShrinkRun], float* sums) {
  float x[kShrinkRuns][kShrinkRows][kShrinkRun];
  EACH (run, kShrinkRuns) {
    EACH (r, kShrinkRows) shrink_load(input, is_bf16, rows[r], shrink_column(start, run, input.columns), x[run][r]);
  }
  EACH (i, kShrinkRows * kShrinkSums) sums[i] = 0;
  EACH (run, kShrinkRuns) {
    EACH (i, kShrinkRun) {
      // What lies past the end of a row may be NaN.
      const int is_inside = start + run * kShrinkThreads * kShrinkRun + i < input.columns;
      EACH (r, kShrinkRows) {
        const float value = is_inside ? x[run][r][i] : 0;
        float* own = sums + r * kShrinkSums;
        EACH (k, kShrinkRanks) own[k] = fma(value, is_inside ? a[run][k][i] : 0, own[k]);
        own[kShrinkRanks] = fma(value, value, own[kShrinkRanks]);
      }
    }
  }
}

EARLY_PORTABLE_KERNEL(lora_shrink) {
  SHARED float shares[kShrinkRows * kShrinkSums][kShrinkThreads + 1];
  const int all_sums = args.ints[2];
  // The outputs' tiles follow the rows of the outputs, and the tokens' tiles end where the sequences start.
  const int tile =
      (args.ints[0] > 0 ? args.sequences_at - kShrinkWords * args.ints[0] : args.rows) + kShrinkWords * BLOCK_X;
  const int first_sum = BLOCK_Y * kShrinkRanks;
  const int table_row = step[tile] * all_sums + first_sum;
  const int has_sums = first_sum % args.ints[1] < step[tile + 1];
  const int count = step[tile + 2];
  const int own_row = step[tile + 3 + min(THREAD / kShrinkSums, kShrinkRows - 1)];
  int rows[kShrinkRows];
  EACH (r, kShrinkRows) rows[r] = step[tile + 3 + r];

  const int start = (BLOCK_Z * kShrinkRuns * kShrinkThreads + THREAD) * kShrinkRun;
  float a[kShrinkRuns][kShrinkRanks][kShrinkRun];
  if (has_sums) {
    EACH (run, kShrinkRuns) {
      const int column = shrink_column(start, run, INPUT(0).columns);
      EACH (k, kShrinkRanks) shrink_load(INPUT(1), 1, table_row + k, column, a[run][k]);
    }
  }
  AWAIT_OPERANDS(has_sums);
  if (has_sums) {
    float sums[kShrinkRows * kShrinkSums];
    if (args.operands[0].is_bf16) {
      shrink_runs(INPUT(0), 1, rows, start, a, sums);
    } else {
      shrink_runs(INPUT(0), 0, rows, start, a, sums);
    }
    EACH (i, kShrinkRows * kShrinkSums) shares[i][THREAD] = sums[i];
  }
  BARRIER();
  const int is_of_squares = THREAD % kShrinkSums == kShrinkRanks;
  if (has_sums && THREAD / kShrinkSums < count && (!is_of_squares || BLOCK_Y == 0)) {
    float totals[4] = {0, 0, 0, 0};
    for (int first = 0; first < kShrinkThreads; first += 4) {
      EACH (i, 4) totals[i] += shares[THREAD][first + i];
    }
    store(OUTPUT, own_row, BLOCK_Z * (all_sums + 1) + (is_of_squares ? all_sums : first_sum + THREAD % kShrinkSums),
          totals[0] + totals[1] + (totals[2] + totals[3]));
  }
}
