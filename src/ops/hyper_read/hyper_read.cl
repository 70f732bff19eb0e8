// A thread makes a batch of values, which share its four sigmoids. Memory bounds it.

enum { kReadBatch = 4 };

PORTABLE_KERNEL(hyper_read) {
  const int row = BLOCK_X;
  const int first = BLOCK_Y * kReadBatch * THREADS + THREAD;
  float logits[4];
  float streams[kReadBatch][4];
  EACH (i, 4) {
    logits[i] = args.inputs > 1 ? fma(args.floats[0], load(INPUT(1), row, i), constants[i]) : 0;
    EACH (k, kReadBatch)
      streams[k][i] = load(INPUT(0), row, i * OUTPUT.columns + min(first + k * THREADS, OUTPUT.columns - 1));
  }
  float weights[4];
  EACH (i, 4) weights[i] = args.inputs > 1 ? sigmoid(logits[i]) + args.floats[1] : 0.25f;
  EACH (k, kReadBatch) {
    float sum = 0;
    EACH (i, 4) sum = fma(weights[i], streams[k][i], sum);
    if (first + k * THREADS < OUTPUT.columns) store(OUTPUT, row, first + k * THREADS, sum);
  }
}
