// A thread copies one value. Memory bounds it.

PORTABLE_KERNEL(gather_rows) {
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) store(OUTPUT, BLOCK_X, column, load(INPUT(0), ROW_OF_OUTPUT(BLOCK_X), column));
}
