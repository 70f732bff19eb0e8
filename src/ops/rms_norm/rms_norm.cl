// Block (x, y) norms run y of row x. Its threads stride over the run twice, and the second time it is in the cache. For
// one row, the latency of those two passes bounds it.

PORTABLE_KERNEL(rms_norm) {
  REDUCTION_SCRATCH(scratch);
  const int size = args.ints[0];
  const int adds = args.ints[1];
  const float epsilon = args.floats[0];
  const int row = BLOCK_X;
  const int first = BLOCK_Y * size;

  float squares = 0;
#pragma unroll 8
  for (int i = THREAD; i < size; i += THREADS) {
    const float value = load(INPUT(0), row, first + i);
    squares = fma(value, value, squares);
  }
  const float inverse = 1 / sqrt(group_sum(squares, scratch) / size + epsilon);
#pragma unroll 8
  for (int i = THREAD; i < size; i += THREADS) {
    float value = load(INPUT(0), row, first + i) * inverse * constants[i];
    if (args.inputs > 1) value *= silu(load(INPUT(1), row, first + i));
    store(OUTPUT, row, first + i, adds ? load(OUTPUT, row, first + i) + value : value);
  }
}
