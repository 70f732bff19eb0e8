// A thread copies one value. Memory bounds it.

PORTABLE_KERNEL(copy) {
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) store(OUTPUT, row, column, args.floats[0] * load(INPUT(0), row, column));
}
