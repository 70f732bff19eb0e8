// A thread makes one value. Memory bounds it.

PORTABLE_KERNEL(query_scale) {
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  const int periods = (POSITION_OF_ROW(row) + args.ints[1]) / args.ints[0];
  if (column < OUTPUT.columns)
    store(OUTPUT, row, column, load(INPUT(0), row, column) * (1 + args.floats[0] * log1p((float)periods)));
}
