// A block takes one row, and a thread finds the rank of an expert by counting those before it. The latency of that
// pass over shared memory bounds it.

enum { kChoiceMaxExperts = 1024 };

DEVICE_FUNCTION float root_of_softplus(float x) { return sqrt((x < 0 ? 0 : x) + log1p(exp(-fabs(x)))); }

PORTABLE_KERNEL(softplus_choice) {
  SHARED float keys[kChoiceMaxExperts];
  const int top_k = args.ints[0];
  const int experts = OUTPUT.columns;
  const int row = BLOCK_X;
  for (int i = THREAD; i < experts; i += THREADS) keys[i] = root_of_softplus(load(INPUT(0), row, i)) + constants[i];
  BARRIER();
  for (int expert = THREAD; expert < experts; expert += THREADS) {
    int times = 0;
    if (args.inputs > 1) {
      for (int i = 0; i < top_k; ++i) times += (int)load(INPUT(1), row, i) == expert ? 1 : 0;
    } else {
      // Nothing stands before NaN, so it is chosen, and shows in the weights.
      int before = 0;
      for (int i = 0; i < experts; ++i)
        before += keys[i] > keys[expert] || (keys[i] == keys[expert] && i < expert) ? 1 : 0;
      times = before < top_k ? 1 : 0;
    }
    const float logarithm = log(max(times, 1) * root_of_softplus(load(INPUT(0), row, expert)));
    store(OUTPUT, row, expert, times == 0 ? args.floats[0] : (logarithm < args.floats[1] ? args.floats[1] : logarithm));
  }
}
