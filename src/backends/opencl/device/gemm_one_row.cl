// The GEMM of gemm_few_rows.cl for one row of input and narrow weights, on a GPU. Those take about as long to decode as
// to read, so each turn's loads are on their way during the turn before. The input passes through local memory, where
// each item brings four values of its slice's chunk. Lane l has pairs l and l + 8 of the strip's rows.
//
// If it NORMALIZES, the row has had no prologue: the gains are applied on the way, and the norm to the sums.

#define LANE_PAIRS (LANE_ROWS / 2)

struct Turn {
  struct PairSpan pairs[LANE_PAIRS];
  float4 values;
  float4 gains;
};

// Chunks past the last repeat it.
INLINE void load_turn(struct Turn* turn, struct Strips strips, global const uchar* strip, global const float4* input,
                      global const float4* gains, int first_chunk) {
  const uint item = get_local_id(0);
  const int chunk = min(first_chunk + (int)(item / kStripLanes), strips.chunks - 1);
  turn->values = input[chunk * kStripLanes + item % kStripLanes];
  if (NORMALIZES) turn->gains = gains[chunk * kStripLanes + item % kStripLanes];
  EACH (i, LANE_PAIRS)
    load_pair_span(&turn->pairs[i], strips, strip, chunk * (kChunk / kOctet), kChunk / kOctet,
                   item % kStripLanes + i * kStripLanes);
}

#if SUBNORMALS && ELEMENT == ELEMENT_INT4
// A code that is masked where it lies is a subnormal float, and the input makes up for its place. That saves a quarter
// of the instructions. Zero points are taken off the sums. Inputs keep their precision from 2^-40 to 2^63.
#define INPUT_UNITS ((float4)(0x1p64f, 0x1p60f, 0x1p56f, 0x1p52f))

INLINE void add_run(const struct Codes codes[LANE_ROWS], int run, local const float4* values, float sums[LANE_ROWS]) {
  float dots[LANE_ROWS] = {0};
  float4 inputs = 0;
  EACH (step, RUN / kOctet) {
    const int octet = run * (RUN / kOctet) + step;
    const float8 x = (float8)(values[2 * octet], values[2 * octet + 1]);
    inputs = step == 0 ? x.lo + x.hi : inputs + x.lo + x.hi;
    EACH (i, LANE_ROWS) {
      const uint word = codes[i].words[octet];
      const uint8 fields = (uint2)(word, word >> 16).s00001111 & (uint4)(0xF, 0xF0, 0xF00, 0xF000).s01230123;
      dots[i] = add_products(as_float8(fields), x, dots[i]);
    }
  }
  const float total = fma(inputs.w, 0x1p12f, fma(inputs.z, 0x1p8f, fma(inputs.y, 0x1p4f, inputs.x)));
  EACH (i, LANE_ROWS)
    sums[i] = fma(fma(as_float(codes[i].zeros[run]), -total, dots[i]) * 0x1p85f, codes[i].scales[run], sums[i]);
}
#else
#define INPUT_UNITS UNIT

INLINE void add_run(const struct Codes codes[LANE_ROWS], int run, local const float4* values, float sums[LANE_ROWS]) {
  float dots[LANE_ROWS] = {0};
  EACH (step, RUN / kOctet) {
    const int octet = run * (RUN / kOctet) + step;
    const float8 x = (float8)(values[2 * octet], values[2 * octet + 1]);
    EACH (i, LANE_ROWS) dots[i] = add_products(decode_octet(&codes[i], octet), x, dots[i]);
  }
  EACH (i, LANE_ROWS) sums[i] = fma(dots[i], codes[i].scales[run], sums[i]);
}
#endif

KERNEL gemm_one_row(GEMM_PARAMETERS, global const float4* gains, float epsilon) {
  local float4 staged[2][SLICES][kStripLanes + 1];
  local float slices[SLICES][1][kStripRows] ALIGNED;
  local struct Ending endings[STRIP_PAIRS];
  const struct Work work = find_work(args, routes, starts, slots);
  const int slice = (uint)get_local_id(0) / kStripLanes;
  const int lane = (uint)get_local_id(0) % kStripLanes;
  global const uchar* strip = strip_at(args, work, weights, get_group_id(1));
  global const float4* own_input = (global const float4*)ROW(input, work.first / args.pairs_an_input);
  const int chunks = chunks_of(args, work);

  float sums[LANE_ROWS] = {0};
  float4 squares = 0;
  struct Turn next;
  load_turn(&next, args.strips, strip, own_input, gains, 0);
  // The end would wait for these, and registers would cost the loop.
  const int pair = get_local_id(0);
  global float* to = ROW(output, output_row(args, work, routes, 0));
  const bool ends = pair < STRIP_PAIRS && work.count > 0;
  if (ends) endings[pair] = load_ending(args, work, weights, get_group_id(1), 2 * pair, to);
#pragma unroll 1
  for (int first = 0; first < chunks; first += SLICES) {
    const struct Turn turn = next;
    local float4* values = staged[(uint)first / SLICES % 2][slice];
    values[lane] = (NORMALIZES ? turn.values * turn.gains : turn.values) * INPUT_UNITS;
    load_turn(&next, args.strips, strip, own_input, gains, first + SLICES < chunks ? first + SLICES : first);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (first + slice < chunks) {
      squares = fma(turn.values, turn.values, squares);
      struct Codes codes[LANE_ROWS];
      EACH (i, LANE_ROWS)
        open_pair_span(&codes[i], &turn.pairs[i / 2], args.strips, lane + i / 2 * kStripLanes, i % 2, kChunk / kOctet);
      EACH (run, kChunk / RUN) add_run(codes, run, values, sums);
    }
  }
  EACH (i, LANE_ROWS) slices[slice][0][2 * (lane + i / 2 * kStripLanes) + i % 2] = sums[i];
#if NORMALIZES
  REDUCTION_SCRATCH(scratch);
  const float total = group_sum(squares.x + squares.y + squares.z + squares.w, scratch);
  const float factor = 1 / sqrt(total / args.strips.inputs + epsilon);
#else
  const float factor = 1;
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  if (ends) finish_pair(args, endings[pair], sum_slices(slices, 0, pair) * factor, to);
}
