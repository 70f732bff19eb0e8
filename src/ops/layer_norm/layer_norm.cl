// A block norms one row, in three passes over which each thread keeps to its own columns. Their latency bounds it.

PORTABLE_KERNEL(layer_norm) {
  REDUCTION_SCRATCH(scratch);
  const int size = OUTPUT.columns;
  const int row = BLOCK_X;
  float sum = 0;
  for (int i = THREAD; i < size; i += THREADS) sum += load(INPUT(0), row, i);
  const float mean = group_sum(sum, scratch) / size;
  float squares = 0;
  for (int i = THREAD; i < size; i += THREADS) {
    const float apart = load(INPUT(0), row, i) - mean;
    squares = fma(apart, apart, squares);
  }
  const float inverse = 1 / sqrt(group_sum(squares, scratch) / size + args.floats[0]);
  for (int i = THREAD; i < size; i += THREADS)
    store(OUTPUT, row, i, fma((load(INPUT(0), row, i) - mean) * inverse, constants[i], constants[size + i]));
}
