// A thread makes one value. Memory bounds it.

PORTABLE_KERNEL(gate) {
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) {
    const float x = load(INPUT(0), row, column);
    const float up = args.inputs > 1 ? load(INPUT(1), row, column) : load(INPUT(0), row, OUTPUT.columns + column);
    store(OUTPUT, row, column, gated_by(x, up, args.floats[0], args.floats[1], args.floats[2], args.floats[3]));
  }
}
