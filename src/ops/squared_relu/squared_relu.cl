// A thread makes a batch of values, and loads them all before it stores any. Memory bounds it.

enum { kReluBatch = 8 };

PORTABLE_KERNEL(squared_relu) {
  const int row = BLOCK_X;
  const int first = BLOCK_Y * kReluBatch * THREADS + THREAD;
  float values[kReluBatch];
  EACH (k, kReluBatch) values[k] = first + k * THREADS < OUTPUT.columns ? load(INPUT(0), row, first + k * THREADS) : 0;
  EACH (k, kReluBatch) {
    const float x = values[k];
    if (first + k * THREADS < OUTPUT.columns) store(OUTPUT, row, first + k * THREADS, x < 0 ? 0 : x * x);  // keeps NaN
  }
}
