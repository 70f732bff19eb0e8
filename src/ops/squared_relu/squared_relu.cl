// A thread makes one value. Memory bounds it.

PORTABLE_KERNEL(squared_relu) {
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) {
    const float x = load(INPUT(0), row, column);
    store(OUTPUT, row, column, x < 0 ? 0 : x * x);  // which keeps NaN
  }
}
