// A block takes a run of one row's columns. Its first thread balances the matrix, whose chain of divisions bounds a
// single row. Then a thread has the same column of all four streams, and memory bounds it.

// Each line has entries that lie `along` apart, and lines lie `across` apart.
DEVICE_FUNCTION void divide_by_sums(float* matrix, int across, int along, float epsilon) {
  EACH (line, 4) {
    float sum = epsilon;
    EACH (i, 4) sum += matrix[line * across + i * along];
    const float inverse = 1 / sum;
    EACH (i, 4) matrix[line * across + i * along] *= inverse;
  }
}

PORTABLE_KERNEL(hyper_write) {
  SHARED float mix[20];  // post, and then the matrix
  const int row = BLOCK_X;
  const int size = INPUT(0).columns;
  const float epsilon = args.floats[2];
  if (THREAD == 0) {
    float matrix[16];
    EACH (i, 16) matrix[i] = fma(args.floats[1], load(INPUT(1), row, 4 + i), constants[4 + i]);
    EACH (i, 4) {
      mix[i] = 2 * sigmoid(fma(args.floats[0], load(INPUT(1), row, i), constants[i]));
      const float highest = fmax(fmax(matrix[4 * i], matrix[4 * i + 1]), fmax(matrix[4 * i + 2], matrix[4 * i + 3]));
      EACH (j, 4) matrix[4 * i + j] = exp(matrix[4 * i + j] - highest);
    }
    divide_by_sums(matrix, 4, 1, 0);
    EACH (i, 16) matrix[i] += epsilon;
    for (int pass = 0; pass < args.ints[0]; ++pass) {
      if (pass > 0) divide_by_sums(matrix, 4, 1, epsilon);
      divide_by_sums(matrix, 1, 4, epsilon);
    }
    EACH (i, 16) mix[4 + i] = matrix[i];
  }
  BARRIER();
  const int end = min(size, (BLOCK_Y + 1) * args.ints[1]);
  for (int column = BLOCK_Y * args.ints[1] + THREAD; column < end; column += THREADS) {
    const float result = load(INPUT(0), row, column);
    float streams[4];
    EACH (i, 4) streams[i] = load(OUTPUT, row, i * size + column);
    EACH (j, 4) {
      float sum = mix[j] * result;
      EACH (i, 4) sum = fma(mix[4 + 4 * i + j], streams[i], sum);
      store(OUTPUT, row, j * size + column, sum);
    }
  }
}
