// A thread makes one value. Memory bounds it.

PORTABLE_KERNEL(sigmoid_gate) {
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns)
    store(OUTPUT, row, column, load(INPUT(0), row, column) * sigmoid(load(INPUT(1), row, column)));
}
