// A thread makes one value. Memory bounds it.

PORTABLE_KERNEL(merge_rows) {
  const int count = args.ints[0];
  const int size = INPUT(0).columns;
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) {
    const int terms = OUTPUT.columns > size ? 1 : count;
    float sum = 0;
    for (int k = 0; k < terms; ++k) sum += load(INPUT(0), row * count + column / size + k, column % size);
    store(OUTPUT, row, column, sum / terms);
  }
}
