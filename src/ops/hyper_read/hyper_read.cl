// A thread makes one value. Memory bounds it.

PORTABLE_KERNEL(hyper_read) {
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) {
    float sum = 0;
    EACH (i, 4) {
      const float weight =
          args.inputs > 1 ? sigmoid(fma(args.floats[0], load(INPUT(1), row, i), constants[i])) + args.floats[1] : 0.25f;
      sum = fma(weight, load(INPUT(0), row, i * OUTPUT.columns + column), sum);
    }
    store(OUTPUT, row, column, sum);
  }
}
