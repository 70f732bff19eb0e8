// A thread makes one value. Each block first finds its row's largest logit, in as many parts as a warp has threads.
// Memory bounds it.

enum { kRouterGateParts = 32 };

PORTABLE_KERNEL(router_gate) {
  SHARED float parts[kRouterGateParts];
  const int row = BLOCK_X;
  const int column = BLOCK_Y * THREADS + THREAD;
  float largest = load(INPUT(1), row, 0);
  if (THREAD < kRouterGateParts) {
    for (int i = THREAD; i < INPUT(1).columns; i += kRouterGateParts) largest = fmax(largest, load(INPUT(1), row, i));
    parts[THREAD] = largest;
  }
  BARRIER();
  EACH (i, kRouterGateParts) largest = fmax(largest, parts[i]);
  if (column < OUTPUT.columns) store(OUTPUT, row, column, load(INPUT(0), row, column) * sigmoid(largest));
}
