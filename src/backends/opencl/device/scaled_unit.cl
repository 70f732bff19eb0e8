// CDNA4's scaled MFMA, which multiplies 16 rows by 16 over four chunks of MXFP4 or MXFP8, and applies their scales. It
// stands in the place of matrix_unit.cl, and leaves its sums in the same lanes as that file's MFMA.
//
// The plain instance is a model of the instruction, lane for lane, for work-groups of one wave.

#define LANES 64
#define LANE_ROWS 1
#define LANE_COLUMNS 4
#define SUM(sums, row, column) ((float*)&(sums))[column]
typedef float4 Sums;

INLINE int own_lane(void) { return (uint)get_local_id(0) % LANES; }
INLINE int own_wave(void) { return (uint)get_local_id(0) / LANES; }
INLINE int row_of(int lane, int row) { return lane % 16; }
INLINE int sharer_of(int lane) { return lane / 16; }
INLINE int column_of(int sharer, int column) { return 4 * sharer + column; }

// A lane's share of a row. Of its pieces of 16 bytes, that is the sharer's, and in FP8 the fourth after that too. The
// scale is that of the sharer's chunk, which in FP8 is not where its codes lie.
struct Scaled {
  uint8 codes;
  uint scale;  // in the low byte
};

#define PIECES_OF(element) ((element) == ELEMENT_E2M1 ? 4 : 8)

// A row in local memory is its pieces, and then one that starts with the four scales.
INLINE struct Scaled load_scaled(local const uint4* rows, int element, int lane) {
  local const uint4* row = rows + row_of(lane, 0) * (PIECES_OF(element) + 1);
  const int sharer = sharer_of(lane);
  const struct Scaled share = {(uint8)(row[sharer], PIECES_OF(element) == 8 ? row[4 + sharer] : 0),
                               row[PIECES_OF(element)].x >> 8 * sharer};
  return share;
}

#if UNIT_CDNA4
#define MODEL_SCRATCH(name)
#define FORMAT_OF(element) ((element) == ELEMENT_E2M1 ? 4 : (element) == ELEMENT_E5M2)
#define MULTIPLY_SCALED(a, a_element, b, b_element, sums, scratch)                                                     \
  __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(as_int8((b).codes), as_int8((a).codes), sums, FORMAT_OF(b_element), \
                                                   FORMAT_OF(a_element), 0, (b).scale, 0, (a).scale)
#else
#define MODEL_SCRATCH(name) local struct Scaled name[2 * LANES]
#define MULTIPLY_SCALED model_scaled

// Input `k` of a row, from the lanes that hold it and its scale.
INLINE float modelled_value(local const struct Scaled* lanes, int element, int row, int k) {
  const bool is_narrow = element == ELEMENT_E2M1;
  local const uchar* bytes = (local const uchar*)&lanes[row + 16 * (is_narrow ? k / 32 : k / 16 % 4)].codes;
  const uint code = is_narrow ? bytes[k % 32 / 2] >> k % 2 * 4 & 0xF : bytes[k / 64 * 16 + k % 16];
  return decode(element, code) * decode(ELEMENT_E8M0, lanes[row + 16 * (k / 32)].scale & 0xFF);
}

INLINE Sums model_scaled(struct Scaled a, int a_element, struct Scaled b, int b_element, Sums sums,
                         local struct Scaled* scratch) {
  const int lane = own_lane();
  scratch[lane] = a;
  scratch[LANES + lane] = b;
  barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
  for (int i = 0; i < 4 * 128; ++i) {
    SUM(sums, 0, i / 128) += modelled_value(scratch, a_element, lane % 16, i % 128) *
                             modelled_value(scratch + LANES, b_element, lane / 16 * 4 + i / 128, i % 128);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return sums;
}
#endif

#if defined(ENTRY_test_scaled_unit)
// `operands` holds 16 rows of each element: E2M1, E4M3 and E5M2. The one wave adds up products that have each of them
// on each side.
KERNEL test_scaled_unit(global const uint4* operands, global float* tile) {
  MODEL_SCRATCH(scratch);
  local uint4 rows[16 * (5 + 9 + 9)];
  SHARED_LOOP (i, 16 * (5 + 9 + 9)) rows[i] = operands[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  const int lane = own_lane();
  const struct Scaled e2m1 = load_scaled(rows, ELEMENT_E2M1, lane);
  const struct Scaled e4m3 = load_scaled(rows + 16 * 5, ELEMENT_E4M3, lane);
  const struct Scaled e5m2 = load_scaled(rows + 16 * (5 + 9), ELEMENT_E5M2, lane);
  Sums sums = 0;
  sums = MULTIPLY_SCALED(e2m1, ELEMENT_E2M1, e4m3, ELEMENT_E4M3, sums, scratch);
  sums = MULTIPLY_SCALED(e4m3, ELEMENT_E4M3, e5m2, ELEMENT_E5M2, sums, scratch);
  sums = MULTIPLY_SCALED(e5m2, ELEMENT_E5M2, e2m1, ELEMENT_E2M1, sums, scratch);
  EACH (i, LANE_COLUMNS) tile[16 * row_of(lane, 0) + column_of(sharer_of(lane), i)] = SUM(sums, 0, i);
}
#endif
