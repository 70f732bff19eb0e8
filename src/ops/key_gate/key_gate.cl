// Block (x, y) takes stream y of row x. Its threads stride over the key and the query, and then over the value. Memory
// bounds it.

PORTABLE_KERNEL(key_gate) {
  REDUCTION_SCRATCH(scratch);
  const int row = BLOCK_X;
  const int size = INPUT(2).columns;
  const int first = BLOCK_Y * size;
  float dot = 0;
  for (int i = first + THREAD; i < first + size; i += THREADS)
    dot = fma(load(INPUT(0), row, i), load(INPUT(1), row, i), dot);
  const float score = group_sum(dot, scratch) * args.floats[0];
  const float root = sqrt(fabs(score) < args.floats[1] ? args.floats[1] : fabs(score));
  const float gate = sigmoid(score == 0 ? 0 : copysign(root, score));
  for (int i = THREAD; i < size; i += THREADS) store(OUTPUT, row, first + i, gate * load(INPUT(2), row, i));
}
