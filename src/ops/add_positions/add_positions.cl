// A thread adds to one value, from the 2 x 2 or 4 x 4 points around its row's place. The cache bounds it.

DEVICE_FUNCTION float weight_of_tap(int is_bicubic, float distance) {
  const float x = fabs(distance);
  if (!is_bicubic) return 1 - x;
  return x <= 1 ? (1.25f * x - 2.25f) * x * x + 1 : -0.75f * (((x - 5) * x + 8) * x - 4);
}

PORTABLE_KERNEL(add_positions) {
  const int height = args.ints[0];
  const int width = args.ints[1];
  const int is_bicubic = args.ints[2];
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  if (column < OUTPUT.columns) {
    const float place_y = load(INPUT(0), row, 0);
    const float place_x = load(INPUT(0), row, 1);
    float sum = load(OUTPUT, row, column);
    for (int y = (int)floor(place_y) - is_bicubic; y <= (int)floor(place_y) + 1 + is_bicubic; ++y) {
      for (int x = (int)floor(place_x) - is_bicubic; x <= (int)floor(place_x) + 1 + is_bicubic; ++x) {
        const int point = min(max(y, 0), height - 1) * width + min(max(x, 0), width - 1);
        sum = fma(weight_of_tap(is_bicubic, y - place_y) * weight_of_tap(is_bicubic, x - place_x),
                  constants[point * OUTPUT.columns + column], sum);
      }
    }
    store(OUTPUT, row, column, sum);
  }
}
