// A thread makes one value. Memory bounds it.

PORTABLE_KERNEL(gate) {
  const float alpha = args.floats[0];
  const float limit = args.floats[1];
  const float offset = args.floats[2];
  const float cubic = args.floats[3];
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) {
    float x = load(INPUT(0), row, column);
    float up = args.inputs > 1 ? load(INPUT(1), row, column) : load(INPUT(0), row, OUTPUT.columns + column);
    // Both comparisons keep NaN.
    x = x > limit ? limit : x;
    up = up < -limit ? -limit : (up > limit ? limit : up);
    store(OUTPUT, row, column, x * sigmoid(alpha * (x + cubic * x * x * x)) * (up + offset));
  }
}
