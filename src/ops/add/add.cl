// A thread adds one value. Memory bounds it.

PORTABLE_KERNEL(add) {
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) {
    const float weight = args.inputs > 1 ? sigmoid(load(INPUT(1), row, 0)) : 1;
    store(OUTPUT, row, column, load(OUTPUT, row, column) + weight * load(INPUT(0), row, column));
  }
}
