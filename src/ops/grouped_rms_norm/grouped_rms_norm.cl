// Block (x, y) takes group y of row x, and its threads stride over that group twice. For one row, the latency of those
// passes bounds it, so a thread loads a batch of values before it stores any: the output may be the input.

enum { kGroupedNormBatch = 8 };

PORTABLE_KERNEL(grouped_rms_norm) {
  REDUCTION_SCRATCH(scratch);
  const int only_measures = args.ints[1];
  const int row = BLOCK_X;
  const int first = (int)constants[3 * BLOCK_Y];
  const int end = first + (int)constants[3 * BLOCK_Y + 1];
  GLOBAL const float* weights = constants + 3 * args.ints[0];

  float squares = 0;
  for (int start = first + THREAD; args.inputs == 1 && start < end; start += kGroupedNormBatch * THREADS) {
    float values[kGroupedNormBatch];
    EACH (k, kGroupedNormBatch) values[k] = start + k * THREADS < end ? load(INPUT(0), row, start + k * THREADS) : 0;
    EACH (k, kGroupedNormBatch) squares = fma(values[k], values[k], squares);
  }
  float mean = group_sum(squares, scratch) * constants[3 * BLOCK_Y + 2];
  if (only_measures && THREAD == 0) store(OUTPUT, row, BLOCK_Y, mean);
  if (args.inputs > 1) mean = fabs(load(INPUT(1), row, BLOCK_Y));
  const float inverse = 1 / sqrt(mean + args.floats[0]);
  for (int start = first + THREAD; !only_measures && start < end; start += kGroupedNormBatch * THREADS) {
    float values[kGroupedNormBatch];
    EACH (k, kGroupedNormBatch) {
      const int i = start + k * THREADS;
      values[k] = i < end ? load(INPUT(0), row, i) * inverse * weights[i] : 0;
    }
    EACH (k, kGroupedNormBatch) {
      if (start + k * THREADS < end) store(OUTPUT, row, start + k * THREADS, values[k]);
    }
  }
}
