// Block (x, y) norms run y of row x. Its threads stride over the run twice, and the second time it is in the cache. For
// one row, the latency of those two passes bounds it. So a thread loads a batch of values before it stores any: the
// output may be the input, which forbids the compiler to move a load up past a store.

enum { kNormBatch = 8 };

PORTABLE_KERNEL(rms_norm) {
  REDUCTION_SCRATCH(scratch);
  const int size = args.ints[0];
  const int adds = args.ints[1];
  const float epsilon = args.floats[0];
  const float sum_factor = args.floats[1];
  const int row = BLOCK_X;
  const int first = BLOCK_Y * size;

  float squares = 0;
  for (int start = THREAD; start < size; start += kNormBatch * THREADS) {
    float values[kNormBatch];
    // Past the end, a thread reads its own first value again, which no other thread writes.
    EACH (k, kNormBatch)
      values[k] = load(INPUT(0), row, first + (start + k * THREADS < size ? start + k * THREADS : start));
    EACH (k, kNormBatch) squares = start + k * THREADS < size ? fma(values[k], values[k], squares) : squares;
  }
  const float inverse = 1 / sqrt(group_sum(squares, scratch) / size + epsilon);
  for (int start = THREAD; start < size; start += kNormBatch * THREADS) {
    float values[kNormBatch];
    EACH (k, kNormBatch) {
      const int i = start + k * THREADS < size ? start + k * THREADS : start;
      values[k] = load(INPUT(0), row, first + i) * inverse * constants[i];
      if (args.inputs > 1) values[k] *= silu(load(INPUT(1), row, first + i));
      if (adds) values[k] = (load(OUTPUT, row, first + i) + values[k]) * sum_factor;
    }
    EACH (k, kNormBatch) {
      if (start + k * THREADS < size) store(OUTPUT, row, first + start + k * THREADS, values[k]);
    }
  }
}
