// A thread makes one value. Memory bounds it.

PORTABLE_KERNEL(affine) {
  const int period = args.ints[0];
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) {
    const float x = fma(load(INPUT(0), row, column), constants[column % period], constants[period + column % period]);
    // Both comparisons keep NaN.
    store(OUTPUT, row, column, x < args.floats[0] ? args.floats[0] : (x > args.floats[1] ? args.floats[1] : x));
  }
}
