// The GEMM of MX weights by MX input on scaled MFMA, over the tiles of wave_tiles.cl. Nothing is decoded: the strips
// hold the weights' operands as they are. The input is coded once, in the element INPUT, as [row][step of four
// chunks][the pieces of load_scaled()], and passes through local memory a step at a time.

#define STEP 4
#define ROW_PIECES (PIECES_OF(INPUT) + 1)

#if defined(ENTRY_gemm_scaled)
#define FETCHES ((ROWS * ROW_PIECES + GROUP - 1) / GROUP)

// Both rows of a pair. Chunks past the last repeat it, and meet zeros.
INLINE void load_scaled_pair(struct Scaled pair[2], struct Strips strips, global const uchar* strip, int first_chunk) {
  const int row = row_of(own_lane(), 0);
  const int sharer = sharer_of(own_lane());
  struct PairSpan chunk;
  load_pair_span(&chunk, strips, strip, 4 * min(first_chunk + sharer, strips.chunks - 1), 4, row);
  struct PairSpan halves[2];
  EACH (i, BITS == 8 ? 2 : 0)
    load_pair_span(&halves[i], strips, strip, min(4 * first_chunk + 8 * i + 2 * sharer, 4 * strips.chunks - 2), 2, row);
  EACH (i, 2) {
    pair[i].codes = BITS == 8 ? (uint8)(vload4(0, halves[0].words[i]), vload4(0, halves[1].words[i]))
                              : (uint8)(vload4(0, chunk.words[i]), (uint4)(0));
    pair[i].scale = chunk.scales[0].x >> 8 * i;
  }
}

KERNEL gemm_scaled(GEMM_PARAMETERS) {
  MODEL_SCRATCH(scratch);
  local uint4 staged[FETCHES * GROUP];
  const struct Work work = find_work(args, routes, starts, slots);
  const int item = get_local_id(0);
  global const uchar* own_strips[WAVE_STRIPS];
  EACH (i, WAVE_STRIPS) own_strips[i] = strip_at(args, work, weights, own_strip(i));
  global const uint4* sources[FETCHES];
  EACH (i, FETCHES) {
    const int row = output_row(args, work, routes, (i * GROUP + item) / ROW_PIECES) / args.pairs_an_input;
    sources[i] = (global const uint4*)ROW(input, row) + (i * GROUP + item) % ROW_PIECES;
  }
  const int begin = get_group_id(2) * args.split_chunks;
  const int end = min(begin + args.split_chunks, chunks_of(args, work));

  Sums sums[ROWS / 16][2 * WAVE_STRIPS] = {{0}};
  struct Scaled next[2 * WAVE_STRIPS];
  uint4 fetched[FETCHES];
  EACH (i, WAVE_STRIPS) load_scaled_pair(next + 2 * i, args.strips, own_strips[i], begin);
  EACH (i, FETCHES) fetched[i] = sources[i][begin / STEP * ROW_PIECES];
#pragma unroll 1
  for (int first = begin; first < end; first += STEP) {
    struct Scaled a[2 * WAVE_STRIPS];
    EACH (tile, 2 * WAVE_STRIPS) a[tile] = next[tile];
    EACH (i, FETCHES) staged[i * GROUP + item] = fetched[i];
    const int ahead = first + STEP < end ? first + STEP : first;
    EACH (i, WAVE_STRIPS) load_scaled_pair(next + 2 * i, args.strips, own_strips[i], ahead);
    EACH (i, FETCHES) fetched[i] = sources[i][ahead / STEP * ROW_PIECES];
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH (down, ROWS / 16) {
      const struct Scaled b = load_scaled(staged + 16 * down * ROW_PIECES, INPUT, own_lane());
      EACH (tile, 2 * WAVE_STRIPS)
        sums[down][tile] = MULTIPLY_SCALED(a[tile], ELEMENT, b, INPUT, sums[down][tile], scratch);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  finish_tiles(args, work, routes, own_strips, sums, output, output_view, parts);
}
#endif

#if defined(ENTRY_encode_rows)
// Each value is a half once it has lost its scale and the element's unit, and its code is then some of those bits.
INLINE uint code_of(float value) {
  if (INPUT == ELEMENT_E4M3) return encode_e4m3(value);
  ushort bits;
  vstore_half(INPUT == ELEMENT_E2M1 ? value * 0x1p-14f : value, 0, (half*)&bits);
  return INPUT == ELEMENT_E2M1 ? (bits >> 12 & 8) | (bits >> 9 & 7) : bits >> 8;
}

// An item takes an octet that the prologue has rounded, or one of zeros past the last. A scale's exponent is its code.
KERNEL encode_rows(MATRIX(input), int octets, global uint4* coded, global const float2* scales) {
  const size_t row = get_group_id(0);
  const int octet = get_group_id(1) * GROUP + get_local_id(0);
  const int steps = ceil_div(octets, 4 * STEP);
  if (octet >= steps * 4 * STEP) return;
  const int scale = octet < octets ? as_uint(scales[row * (octets / 4) + octet / 4].x) >> 23 & 0xFF : 127;
  const float inverse = decode(ELEMENT_E8M0, max(254 - scale, 0));
  const float8 values = octet < octets ? load_octet(ROW(input, row) + octet * kOctet) * inverse : 0;
  ulong codes = 0;
  EACH (i, kOctet) codes |= (ulong)code_of(((const float*)&values)[i]) << i * PIECES_OF(INPUT);
  global uint4* step = coded + (row * steps + octet / (4 * STEP)) * ROW_PIECES;
  if (INPUT == ELEMENT_E2M1) {
    ((global uint*)step)[octet % (4 * STEP)] = codes;
  } else {
    ((global ulong*)step)[octet % (4 * STEP)] = codes;
  }
  if (octet % 4 == 0) ((global uchar*)(step + PIECES_OF(INPUT)))[octet / 4 % STEP] = scale;
}
#endif
