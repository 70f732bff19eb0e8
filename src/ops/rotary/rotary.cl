// A thread turns one pair of one head. Memory bounds it.

PORTABLE_KERNEL(rotary) {
  const int pairs = args.ints[0];
  const int interleaved = args.ints[2];
  const int row = BLOCK_X;
  const int index = BLOCK_Y * THREADS + THREAD;
  const int pair = index % pairs;
  const int first = index / pairs * args.ints[1] + args.ints[3] + (interleaved ? 2 * pair : pair);
  const int second = first + (interleaved ? 1 : pairs);
  if (first < OUTPUT.columns) {
    const float angle = (float)(POSITION_OF_ROW(row) - args.ints[4]) * constants[pair];
    const float cosine = cos(angle) * args.floats[0];
    const float sine = sin(angle) * args.floats[0];
    const float x = load(OUTPUT, row, first);
    const float y = load(OUTPUT, row, second);
    store(OUTPUT, row, first, x * cosine - y * sine);
    store(OUTPUT, row, second, y * cosine + x * sine);
  }
}
