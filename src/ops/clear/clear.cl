// A thread clears one value. Memory bounds it.

PORTABLE_KERNEL(clear) {
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) store(OUTPUT, BLOCK_X, column, 0);
}
