// A thread makes one value from the inputs alone, and memory bounds it. Only the first rows of a sequence need its old
// window. The sequence may store into the slot that holds that window, so one thread, that of its first row, reads the
// window, makes those rows and does all the stores.

enum { kConvMaxTaps = 10 };

// The input at an offset from the sequence's first row. The old window ends at offset -1.
DEVICE_FUNCTION float conv_input(Tensor input, const float* window, int first_row, int offset, int channel) {
  return offset >= 0 ? load(input, first_row + offset, channel) : window[kConvMaxTaps + offset];
}

PORTABLE_KERNEL(causal_conv) {
  const int past = args.ints[0] - 1;
  const int channels = OUTPUT.columns;
  const int channel = BLOCK_Y * THREADS + THREAD;
  const int sequence = SEQUENCE_OF_ROW(BLOCK_X);
  const int first_row = FIRST_ROW(sequence);
  const int rows = ROW_COUNT(sequence);
  const int own = BLOCK_X - first_row;
  if (channel >= channels || (own > 0 && own < past)) return;

  float window[kConvMaxTaps];
  const int loaded = LOADED_SLOT(sequence);
  for (int tap = 0; own == 0 && tap < past; ++tap)
    window[kConvMaxTaps - past + tap] = loaded < 0 ? 0 : STATE(loaded)[tap * channels + channel];

  const int end = own > 0 ? own + 1 : min(past, rows);
  for (int offset = own; offset < end; ++offset) {
    float sum = args.ints[1] ? constants[channels * (past + 1) + channel] : 0;
    for (int tap = 0; tap <= past; ++tap) {
      sum = fma(conv_input(INPUT(0), window, first_row, offset - past + tap, channel),
                constants[channel * (past + 1) + tap], sum);
    }
    store(OUTPUT, first_row + offset, channel, silu(sum));
  }
  for (int offset = 0; own == 0 && offset < rows; ++offset) {
    const int stored = STORED_SLOT(first_row + offset);
    for (int tap = 0; stored >= 0 && tap < past; ++tap) {
      const float input = conv_input(INPUT(0), window, first_row, offset + 1 - past + tap, channel);
      STATE(stored)[tap * channels + channel] = input;
    }
  }
}
