// A thread writes one token's logit. The constants say which of the input's that is. Memory bounds it.

PORTABLE_KERNEL(spread_logits) {
  const int token = BLOCK_Y * THREADS + THREAD;
  if (token < OUTPUT.columns) {
    const int logit = (int)constants[token];
    store(OUTPUT, BLOCK_X, token, logit < 0 ? args.floats[0] : load(INPUT(0), BLOCK_X, logit));
  }
}
