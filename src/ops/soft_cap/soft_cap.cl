// A thread caps one value. Memory bounds it.

PORTABLE_KERNEL(soft_cap) {
  const float cap = args.floats[0];
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) store(OUTPUT, row, column, cap * tanh(load(INPUT(0), row, column) / cap));
}
