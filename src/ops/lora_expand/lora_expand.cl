// Block x takes a tile, as in lora_shrink.cl, and block y two runs of 128 columns: neighbours, or a run of a gate and
// the same run of its up. It goes through the ranks 16 at a time: each thread adds up the shrink's terms of one sum,
// and then multiplies all sums by the weights of its two columns.
//
// The latency of memory bounds it in decode, so loads are asked for together, without a branch between them.

enum {
  kExpandThreads = 128,
  kExpandRows = 4,
  kExpandWords = 3 + kExpandRows,  // of a tile
  kExpandRanks = 16,
  kExpandRuns = 2,
  kExpandTerms = 5,   // loaded at once
  kExpandGating = 4,  // constants before those of the blocks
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

// One sum of a row's `count` terms, and the sum of their squares. Each term has `sums` sums before those.
DEVICE_FUNCTION void expand_totals(GLOBAL const float* terms, int count, int sums, int index, float* totals) {
  totals[0] = totals[1] = 0;
  for (int first = 0; first < count; first += kExpandTerms) {
    float parts[kExpandTerms][2];
    EACH (t, kExpandTerms) {
      EACH (i, 2) parts[t][i] = terms[min(first + t, count - 1) * (sums + 1) + (i == 0 ? index : sums)];
    }
    EACH (t, kExpandTerms) {
      EACH (i, 2) totals[i] += first + t < count ? parts[t][i] : 0;
    }
  }
}

EARLY_PORTABLE_KERNEL(lora_expand) {
  SHARED float shrunk[kExpandRuns][kExpandRows * kExpandRanks];
  const int is_gated = args.inputs > 2;
  const Tensor table = is_gated ? INPUT(2) : INPUT(1);
  const Tensor before = is_gated ? INPUT(1) : OUTPUT;
  const int tile =
      (args.ints[0] > 0 ? args.sequences_at - kExpandWords * args.ints[0] : args.rows) + kExpandWords * BLOCK_X;
  const int first_weights = step[tile] * before.columns;
  const int rank = step[tile + 1];
  // Rows without an adapter need nothing but their gate.
  const int count = rank > 0 || is_gated ? step[tile + 2] : 0;
  const int own_run = THREAD / (kExpandRows * kExpandRanks);
  const int summed_row = step[tile + 3 + THREAD / kExpandRanks % kExpandRows];
  const int block = kExpandGating + (2 + kExpandRuns) * BLOCK_Y;
  const int first_column = (int)constants[block] + THREAD;
  const int end = (int)constants[block + 1];
  const int first_sum = (int)constants[block + 2 + own_run] * args.ints[1] + THREAD % kExpandRanks;
  int rows[kExpandRows];
  EACH (r, kExpandRows) rows[r] = step[tile + 3 + r];
  int columns[kExpandRuns];
  columns[0] = min(first_column, end - 1);
  columns[1] = is_gated ? columns[0] + OUTPUT.columns : min(first_column + kExpandThreads, end - 1);

  float weights[kExpandRuns][kExpandRanks];
  if (rank > 0) {
    EACH (c, kExpandRuns) expand_weights(table, first_weights + columns[c], 0, weights[c]);
  }
  AWAIT_OPERANDS(count > 0);
  float outputs[kExpandRuns][kExpandRows];
  if (count > 0) {
    EACH (c, kExpandRuns) {
      EACH (r, kExpandRows) outputs[c][r] = expand_old(before, rows[r], columns[c]);
    }
  }
  for (int first = 0; first < rank; first += kExpandRanks) {
    if (first > 0) {
      EACH (c, kExpandRuns) expand_weights(table, first_weights + columns[c], first, weights[c]);
    }
    float totals[2];
    expand_totals((GLOBAL const float*)INPUT(0).data + (size_t)summed_row * INPUT(0).stride, args.ints[3], args.ints[2],
                  first_sum + first, totals);
    shrunk[own_run][THREAD % (kExpandRows * kExpandRanks)] =
        totals[0] / sqrt(fabs(totals[1]) * args.floats[0] + args.floats[1]);
    BARRIER();
    EACH (c, kExpandRuns) {
      EACH (r, kExpandRows) {
        EACH (i, kExpandRanks) outputs[c][r] = fma(shrunk[c][r * kExpandRanks + i], weights[c][i], outputs[c][r]);
      }
    }
    BARRIER();
  }
  EACH (r, kExpandRows) {
    if (r >= count || first_column >= end) continue;
    if (is_gated) {
      store(OUTPUT, rows[r], columns[0],
            gated_by(outputs[0][r], outputs[1][r], constants[0], constants[1], constants[2], constants[3]));
    } else {
      store(OUTPUT, rows[r], columns[0], outputs[0][r]);
      if (first_column + kExpandThreads < end) store(OUTPUT, rows[r], columns[1], outputs[1][r]);
    }
  }
}
