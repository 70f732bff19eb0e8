// The GEMM for a few rows, which memory bounds. A work-group takes one strip for ROWS rows of input. Its items are
// slices of eight lanes: the slices take turns at the chunks, and lane l has rows l, l + 8, l + 16 and l + 24 of the
// strip, so that it uses each input four times. A row's bits do not depend on ROWS.

#define SLICES (GROUP / kStripLanes)
#define LANE_ROWS (kStripRows / kStripLanes)
#define STRIP_PAIRS (kStripRows / 2)

INLINE float2 sum_slices(local const float (*slices)[ROWS][kStripRows], int row, int pair) {
  float2 total = 0;
#pragma unroll 16
  for (int slice = 0; slice < SLICES; ++slice) total += ((local const float2*)slices[slice][row])[pair];
  return total;
}

#if PLAIN

// The emulation, which takes any format a weight at a time.
INLINE void add_chunk(struct Strips strips, global const uchar* strip, int chunk, int lane,
                      global const float* inputs[ROWS], float sums[ROWS][LANE_ROWS]) {
  for (int column = chunk * kChunk; column < min(strips.inputs, (chunk + 1) * kChunk); ++column) {
    EACH (i, LANE_ROWS) {
      const float weight = plain_weight(strips, strip + (lane + i * kStripLanes) * strips.row_bytes, column);
      EACH (row, ROWS) sums[row][i] = fma(weight, inputs[row][column], sums[row][i]);
    }
  }
}

#elif INTEGER_DOTS

// Four unsigned bytes times four signed ones.
INLINE int dot_bytes(uint weights, uint inputs) {
#ifdef cl_khr_integer_dot_product
  return dot_4x8packed_us_int(weights, inputs);
#else
  const int4 products = convert_int4(as_uchar4(weights)) * convert_int4(as_char4(inputs));
  return products.x + products.y + products.z + products.w;
#endif
}

// `inputs` are the codes of one row's chunk.
INLINE void add_integers(const struct Codes codes[LANE_ROWS], global const char8* inputs, float step,
                         float sums[LANE_ROWS]) {
  int total = 0;
  int dots[LANE_ROWS] = {0};
  EACH (octet, kChunk / kOctet) {
    const uint2 x = as_uint2(BITS == 4 ? inputs[octet].s02461357 : inputs[octet]);
    total += dot_bytes(0x01010101u, x.x) + dot_bytes(0x01010101u, x.y);
    EACH (i, LANE_ROWS) {
      const uint word = codes[i].words[octet];
      const uint2 w = BITS == 4 ? (uint2)(word, word >> 4) & 0x0F0F0F0Fu : vload2(octet, codes[i].words);
      dots[i] += dot_bytes(w.x, x.x) + dot_bytes(w.y, x.y);
    }
  }
  EACH (i, LANE_ROWS) sums[i] = fma(dots[i] - (int)codes[i].zeros[0] * total, codes[i].scales[0] * step, sums[i]);
}

#else

INLINE void add_chunk(struct Strips strips, global const uchar* strip, int chunk, int lane,
                      global const float* inputs[ROWS], float sums[ROWS][LANE_ROWS]) {
  float8 first[kChunk / kOctet];
  EACH (octet, kChunk / kOctet) first[octet] = load_octet(inputs[0] + chunk * kChunk + octet * kOctet);
  struct Codes codes[LANE_ROWS];
  EACH (i, LANE_ROWS) load_codes(&codes[i], strips, strip, chunk, lane + i * kStripLanes);
  end_loads();
  EACH (run, kChunk / RUN) {
    float parts[ROWS][LANE_ROWS] = {{0}};
    EACH (step, RUN / kOctet) {
      const int octet = run * (RUN / kOctet) + step;
      float8 x[ROWS];
      // UNIT goes where it takes fewer products. Either way is exact.
      EACH (row, ROWS)
        x[row] = ROWS == 1 ? in_units(first[octet], true) : load_octet(inputs[row] + chunk * kChunk + octet * kOctet);
      EACH (i, LANE_ROWS) {
        const float8 w = in_units(decode_octet(&codes[i], octet), ROWS > 1);
        EACH (row, ROWS) parts[row][i] = add_products(w, x[row], parts[row][i]);
      }
    }
    EACH (row, ROWS) {
      EACH (i, LANE_ROWS) sums[row][i] = fma(parts[row][i], codes[i].scales[run], sums[row][i]);
    }
  }
}

#endif

#if defined(ENTRY_gemm_few_rows)
// Only INTEGER_DOTS reads the prologue's `input_codes` and `input_scales`.
KERNEL gemm_few_rows(GEMM_PARAMETERS, global const char8* input_codes, global const float2* input_scales) {
  local float slices[SLICES][ROWS][kStripRows] ALIGNED;
  const struct Work work = find_work(args, routes, starts, slots);
  const int item = get_local_id(0);
  const int lane = item % kStripLanes;
  global const uchar* strip = strip_at(args, work, weights, get_group_id(1));
  int rows[ROWS];
  global const float* inputs[ROWS];
  EACH (row, ROWS) {
    rows[row] = output_row(args, work, routes, row) / args.pairs_an_input;
    inputs[row] = ROW(input, rows[row]);
  }

  float sums[ROWS][LANE_ROWS] = {{0}};
  for (int chunk = item / kStripLanes; chunk < chunks_of(args, work); chunk += SLICES) {
#if INTEGER_DOTS
    struct Codes codes[LANE_ROWS];
    EACH (i, LANE_ROWS) load_codes(&codes[i], args.strips, strip, chunk, lane + i * kStripLanes);
    const int groups = ceil_div(args.strips.inputs, args.rounding_group);
    EACH (row, ROWS) {
      add_integers(codes, input_codes + ((size_t)rows[row] * args.strips.chunks + chunk) * (kChunk / kOctet),
                   input_scales[(size_t)rows[row] * groups + chunk * kChunk / args.rounding_group].x, sums[row]);
    }
#else
    add_chunk(args.strips, strip, chunk, lane, inputs, sums);
#endif
  }
  EACH (row, ROWS) {
    EACH (i, LANE_ROWS) slices[item / kStripLanes][row][lane + i * kStripLanes] = sums[row][i];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  const int own_row = item / STRIP_PAIRS;
  if (own_row >= work.count) return;
  global float* to = ROW(output, output_row(args, work, routes, own_row));
  const struct Ending ending = load_ending(args, work, weights, get_group_id(1), item % STRIP_PAIRS * 2, to);
  finish_pair(args, ending, sum_slices(slices, own_row, item % STRIP_PAIRS), to);
}
#endif
