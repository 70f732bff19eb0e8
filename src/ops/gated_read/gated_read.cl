// A thread makes one value from its four streams. Memory bounds it.

PORTABLE_KERNEL(gated_read) {
  const int row = BLOCK_X;
  const int column = min(BLOCK_Y * THREADS + THREAD, OUTPUT.columns - 1);
  float streams[4];
  float logits[4];
  EACH (i, 4) streams[i] = load(INPUT(0), row, i * OUTPUT.columns + column);
  EACH (i, 4) logits[i] = load(INPUT(1), row, i * OUTPUT.columns + column);
  float sum = 0;
  EACH (i, 4) sum = fma(sigmoid(logits[i]), streams[i], sum);
  if (BLOCK_Y * THREADS + THREAD == column) store(OUTPUT, row, column, 0.25f * sum);
}
