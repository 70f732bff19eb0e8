// Reads the strips of strips.h. The host defines ELEMENT and its BITS, SCALE, ZEROS, BANDS, and RUN, the inputs of a
// chunk that surely share a scale.

#if !PLAIN

// What decode_octet() leaves out of each value.
#if ELEMENT == ELEMENT_E2M1 || ELEMENT == ELEMENT_E2M3
#define UNIT 0x1p14f
#elif ELEMENT == ELEMENT_E3M2
#define UNIT 0x1p12f
#elif ELEMENT == ELEMENT_E4M3
#define UNIT 0x1p8f
#else
#define UNIT 1.0f
#endif

// Not every compiler leaves out a product with 1.
INLINE float8 in_units(float8 values, bool applies) { return applies && UNIT != 1 ? values * UNIT : values; }

// One chunk of one row.
struct Codes {
  uint words[BITS];
  float scales[kChunk / RUN];
  uint zeros[kChunk / RUN];
};

INLINE float load_scale(global const uchar* scales, int index) {
#if SCALE == ELEMENT_FP32
  return ((global const float*)scales)[index];
#elif SCALE == ELEMENT_FP16 || SCALE == ELEMENT_BF16
  return decode(SCALE, ((global const ushort*)scales)[index]);
#else
  return decode(SCALE, scales[index]);
#endif
}

INLINE void load_codes(struct Codes* codes, struct Strips strips, global const uchar* strip, int chunk, int row) {
  global const uint4* pieces = (global const uint4*)strip + chunk * (kStripRows * BITS / 4);
#pragma unroll
  for (int piece = 0; piece < BITS / 4; ++piece) vstore4(pieces[piece * kStripRows + row], piece, codes->words);
#if BITS == 6
  vstore2(((global const uint2*)(pieces + kStripRows))[row], 2, codes->words);
#endif
#pragma unroll
  for (int run = 0; run < kChunk / RUN; ++run) {
    const int group = (uint)(chunk * kChunk + run * RUN) / strips.group;
    const int index = BANDS ? 2 * group + (row >> strips.band_shift & 1) : group * kStripRows + row;
    codes->scales[run] = BITS > 8 ? 1 : load_scale(strip + strips.scales_at, index);
    global const uchar* zeros = strip + strips.zeros_at + group * (kStripRows * BITS / 8);
    codes->zeros[run] = !ZEROS ? strips.middle_code : (BITS == 4 ? zeros[row / 2] >> row % 2 * 4 & 0xF : zeros[row]);
  }
}

// Some neighbouring octets of a chunk, for both rows of a pair, as they were loaded. Nothing waits for them until they
// are opened.
struct PairSpan {
  uint words[2][BITS];
  uint2 scales[kChunk / RUN];
  uint zeros[kChunk / RUN];
};

// The `octets` must fill whole pieces.
INLINE void load_pair_span(struct PairSpan* span, struct Strips strips, global const uchar* strip, uint first,
                           int octets, uint pair) {
  const uint chunk = first / (kChunk / kOctet);
  global const uint4* pieces = (global const uint4*)strip + chunk * (kStripRows * BITS / 4);
  if (BITS >= 8) pieces += first % (kChunk / kOctet) * BITS / 16 * kStripRows;
  EACH (row, 2) {
    EACH (piece, octets * BITS / 16) vstore4(pieces[piece * kStripRows + 2 * pair + row], piece, span->words[row]);
#if BITS == 6
    vstore2(((global const uint2*)(pieces + kStripRows))[2 * pair + row], 2, span->words[row]);
#endif
  }
  EACH (run, BITS > 8 ? 0 : (octets * kOctet + RUN - 1) / RUN) {
    const uint group = (first * kOctet + run * RUN) / strips.group;
    const uint index = BANDS ? group : group * (kStripRows / 2) + pair;
    global const uchar* scales = strip + strips.scales_at;
    if (bit_width(SCALE) == 32) span->scales[run] = ((global const uint2*)scales)[index];
    if (bit_width(SCALE) == 16) span->scales[run].x = ((global const uint*)scales)[index];
    if (bit_width(SCALE) == 8) span->scales[run].x = ((global const ushort*)scales)[index];
    global const uchar* zeros = strip + strips.zeros_at + group * (kStripRows * BITS / 8);
    if (ZEROS) span->zeros[run] = BITS == 4 ? zeros[pair] : ((global const ushort*)zeros)[pair];
  }
}

// The span of one row, as the start of a chunk.
INLINE void open_pair_span(struct Codes* codes, const struct PairSpan* span, struct Strips strips, int pair, int row,
                           int octets) {
  EACH (i, octets * BITS / 4) codes->words[i] = span->words[row][i];
  EACH (run, BITS > 8 ? 0 : (octets * kOctet + RUN - 1) / RUN) {
    const int bits = bit_width(SCALE);
    const int side = BANDS ? (2 * pair + row) >> strips.band_shift & 1 : row;
    const uint2 both = span->scales[run];
    codes->scales[run] =
        decode(SCALE, bits == 32 ? (side ? both.y : both.x) : both.x >> side * bits & (1u << bits) - 1);
    codes->zeros[run] = ZEROS ? span->zeros[run] >> row * BITS & (1u << BITS) - 1 : strips.middle_code;
  }
}

// Each field takes the place of the zero point in a float whose last bit there is worth 1.
INLINE float8 centre_fields(uint8 words, uint8 masks, float8 magic, uint zero) {
  const float8 centre = magic + zero;
  return as_float8(bitselect(as_uint8(centre), words, masks)) - centre;
}

#if HALVES
// The same in halves, two at a time.
INLINE float8 centre_pairs(uint4 pairs, uint zero) {
  return convert_float8(as_half8(pairs | 0x64006400u) - as_half8((ushort8)(0x6400 | zero)));
}
#endif

INLINE float8 decode_octet(const struct Codes* codes, int octet) {
  const uint zero = codes->zeros[octet * kOctet / RUN];
#if ELEMENT == ELEMENT_FP32
  return as_float8(vload8(octet, codes->words));
#elif ELEMENT == ELEMENT_FP16
  return widen_halves(vload4(octet, codes->words));
#elif ELEMENT == ELEMENT_BF16
  return widen_bf16(vload4(octet, codes->words));
#elif ELEMENT == ELEMENT_E4M3 || ELEMENT == ELEMENT_E5M2
  return widen_bytes(vload2(octet, codes->words), ELEMENT == ELEMENT_E4M3);
#elif ELEMENT == ELEMENT_INT8
  const uint2 bytes = vload2(octet, codes->words);
#if HALVES
  return centre_pairs((uint4)(bytes, bytes >> 8).s0213 & 0x00FF00FFu, zero).s02134657;
#else
  return centre_fields((uint4)(bytes, bytes >> 16).s00221133, (uint2)(0xFF, 0xFF00).s01010101,
                       (float2)(0x1p23f, 0x1p15f).s01010101, zero);
#endif
#elif ELEMENT == ELEMENT_INT4
  const uint word = codes->words[octet];
#if HALVES
  return centre_pairs((uint4)(word) >> (uint4)(0, 4, 8, 12) & 0x000F000Fu, zero).s02461357;
#else
  return centre_fields((uint2)(word, word >> 16).s00001111, (uint4)(0xF, 0xF0, 0xF00, 0xF000).s01230123,
                       (float4)(0x1p23f, 0x1p19f, 0x1p15f, 0x1p11f).s01230123, zero);
#endif
#elif ELEMENT == ELEMENT_E2M1
  const uint word = codes->words[octet];
  const uint4 magnitudes = (uint4)(word << 9, word << 5, word << 1, word >> 3) & 0x0E000E00u;
  return widen_halves(magnitudes | ((uint4)(word) << (uint4)(12, 8, 4, 0) & 0x80008000u)).s02461357;
#else
  const uint4 word = codes->words[octet];
  uint4 magnitudes = word << (uint4)(9, 6, 3, 0) & 0x0E000E00u;
  const uint4 low_bits = codes->words[4 + octet / 2];
  magnitudes |= (octet % 2 == 0 ? low_bits << (uint4)(7, 5, 3, 1) : low_bits >> (uint4)(1, 3, 5, 7)) & 0x01800180u;
  if (ELEMENT == ELEMENT_E3M2) magnitudes <<= 1;
  return widen_halves(magnitudes | (word << (uint4)(3, 2, 1, 0) & 0x80008000u)).s02461357;
#endif
}

#endif
