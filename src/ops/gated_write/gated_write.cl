// A thread adds one value of the result to all four streams. Memory bounds it.

PORTABLE_KERNEL(gated_write) {
  const int row = BLOCK_X;
  const int size = INPUT(0).columns;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < size) {
    const float twice = 2 * load(INPUT(0), row, column);
    float sums[4];
    float logits[4];
    EACH (i, 4) sums[i] = load(OUTPUT, row, i * size + column);
    EACH (i, 4) logits[i] = load(INPUT(1), row, i);
    EACH (i, 4) store(OUTPUT, row, i * size + column, fma(sigmoid(logits[i]), twice, sums[i]));
  }
}
