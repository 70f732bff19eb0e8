// Memory bounds it. A thread loads four values before it stores any, since the output may be the input.

PORTABLE_KERNEL(gelu) {
  const int row = BLOCK_X;
  const int first = 4 * BLOCK_Y * THREADS + THREAD;
  float values[4];
  EACH (k, 4) values[k] = first + k * THREADS < OUTPUT.columns ? load(INPUT(0), row, first + k * THREADS) : 0;
  EACH (k, 4) {
    const float x = values[k];
    const float share =
        args.ints[0] ? sigmoid(args.floats[0] * (x + args.floats[1] * x * x * x)) : 0.5f + 0.5f * erf(0.70710678f * x);
    if (first + k * THREADS < OUTPUT.columns) store(OUTPUT, row, first + k * THREADS, x * share);
  }
}
