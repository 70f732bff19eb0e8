// One interface to the matrix units of all vendors. The host picks an instance by its UNIT_ macro.
//
// A wave of LANES neighbouring work-items multiplies 16 rows of A by 16 rows of B, over a chunk of 32 inputs in bf16.
// A row is four pieces of 16 bytes. B lies in local memory, with its rows ROW_PIECES apart. A comes from registers: a
// lane holds LANE_ROWS of its rows, and the SHARERS of a row each hold LANE_PIECES neighbouring pieces. A lane gets
// LANE_COLUMNS sums for each of those same rows, so one product can be the A of the next. An instance may take the
// inputs in any order that is the same for both sides. It defines:
//
//   row_of(), sharer_of()   a lane's rows of A, and which of their sharers it is. Sharers are SHARER_STEP lanes apart.
//   column_of()             the row of B that one of a sharer's sums belongs to
//   make_a(), load_b()      a lane's share of an operand, A's from pieces as [row][piece]
//   multiply_tiles()        adds the products to a lane's Sums, which SUM() indexes
//   exchange()              the word of the lane whose number differs in some bits, if rows have several sharers
//
// The whole wave calls the last four. Tests put models in the place of INSTRUCTION and EXCHANGE.

#define SHARERS (LANES * LANE_ROWS / 16)
#define LANE_PIECES (4 / SHARERS)
#define LANE_COLUMNS (16 / SHARERS)

#if UNIT_NVIDIA
// mma.m16n8k16, twice along the inputs and twice along B.
#define LANES 32
#define LANE_ROWS 2
#define SHARER_STEP 1
// A swizzle spreads a column of pieces over the banks, as padding does for the others.
#define ROW_PIECES 4
#define PIECE(rows, row, piece) (rows)[(row) * ROW_PIECES + ((piece) ^ ((row) / 2 + (row) / 8 * 2) % 4)]
#define SUM(sums, row, column) ((float*)&(sums))[(column) / 2 * 4 + 2 * (row) + (column) % 2]
#ifndef INSTRUCTION
#define HAS_PTX 1
#define INSTRUCTION mma_m16n8k16
INLINE float4 mma_m16n8k16(uint4 a, uint2 b, float4 sums) {
  float s0 = sums.s0, s1 = sums.s1, s2 = sums.s2, s3 = sums.s3;
  __asm__ volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3)
      : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s1));
  return (float4)(s0, s1, s2, s3);
}
#define EXCHANGE shuffle_butterfly
INLINE uint shuffle_butterfly(uint word, int lane, int bits) {
  __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(word) : "r"(bits));
  return word;
}
#endif
typedef uint8 OperandA, OperandB;
typedef float8 Sums;

INLINE int row_of(int lane, int row) { return lane / 4 + 8 * row; }
INLINE int sharer_of(int lane) { return lane % 4; }
INLINE int column_of(int sharer, int column) { return column / 2 * 8 + 2 * sharer + column % 2; }
INLINE uint8 make_a(const uint4* pieces, int lane) { return (uint8)(pieces[0], pieces[1]); }
INLINE uint8 load_b(local const uint4* rows, int lane) {
  return (uint8)(PIECE(rows, lane / 4, lane % 4), PIECE(rows, lane / 4 + 8, lane % 4));
}
INLINE Sums multiply_tiles(uint8 a, uint8 b, Sums sums) {
  return (Sums)(INSTRUCTION(a.s2637, b.s23, INSTRUCTION(a.s0415, b.s01, sums.lo)),
                INSTRUCTION(a.s2637, b.s67, INSTRUCTION(a.s0415, b.s45, sums.hi)));
}

#else
// These instructions leave a lane with sums of one row of their second operand, so that is where A goes.
#define LANE_ROWS 1
#define SHARER_STEP 16
#define ROW_PIECES 5
#define PIECE(rows, row, piece) (rows)[(row) * ROW_PIECES + (piece)]
#define SUM(sums, row, column) ((float*)&(sums))[column]
#if !defined(EXCHANGE) && (UNIT_CDNA || UNIT_CDNA4 || UNIT_RDNA3 || UNIT_RDNA4)
#define EXCHANGE(word, lane, bits) __builtin_amdgcn_ds_bpermute(4 * ((lane) ^ (bits)), word)
#endif

INLINE int row_of(int lane, int row) { return lane % 16; }
INLINE int sharer_of(int lane) { return lane / 16; }
#endif

#if UNIT_CDNA || UNIT_CDNA4
// MFMA, which takes half a chunk before CDNA4.
#define LANES 64
#if !defined(INSTRUCTION) && UNIT_CDNA4
typedef __bf16 Bf16x8 __attribute__((ext_vector_type(8)));
#define INSTRUCTION(a, b, sums) \
  __builtin_amdgcn_mfma_f32_16x16x32_bf16(__builtin_astype(a, Bf16x8), __builtin_astype(b, Bf16x8), sums, 0, 0, 0)
#elif !defined(INSTRUCTION)
#define INSTRUCTION(a, b, sums) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_short4(a), as_short4(b), sums, 0, 0, 0)
#endif
typedef uint4 OperandA, OperandB;
typedef float4 Sums;

INLINE int column_of(int sharer, int column) { return 4 * sharer + column; }
INLINE uint4 make_a(const uint4* pieces, int lane) { return pieces[0]; }
INLINE uint4 load_b(local const uint4* rows, int lane) { return PIECE(rows, lane % 16, lane / 16); }
INLINE Sums multiply_tiles(uint4 a, uint4 b, Sums sums) {
#if UNIT_CDNA4
  return INSTRUCTION(b, a, sums);
#else
  return INSTRUCTION(b.hi, a.hi, INSTRUCTION(b.lo, a.lo, sums));
#endif
}

#elif UNIT_RDNA3
// WMMA, twice along the inputs. Both halves of the wave must hold whole rows, so they trade their pieces of A.
#define LANES 32
#ifndef INSTRUCTION
#define INSTRUCTION(a, b, sums) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_short16(a), as_short16(b), sums)
#endif
typedef uint16 OperandA, OperandB;
typedef float8 Sums;

INLINE int column_of(int sharer, int column) { return 2 * column + sharer; }
INLINE uint16 make_a(const uint4* pieces, int lane) {
  const uint8 own = (uint8)(pieces[0], pieces[1]);
  uint8 other;
  EACH (i, 8) ((uint*)&other)[i] = EXCHANGE(((const uint*)&own)[i], lane, 16);
  return lane < 16 ? (uint16)(own, other) : (uint16)(other, own);
}
INLINE uint16 load_b(local const uint4* rows, int lane) {
  local const uint4* row = &PIECE(rows, lane % 16, 0);
  return (uint16)(row[0], row[1], row[2], row[3]);
}
INLINE Sums multiply_tiles(uint16 a, uint16 b, Sums sums) {
  return INSTRUCTION(b.hi, a.hi, INSTRUCTION(b.lo, a.lo, sums));
}

#elif UNIT_RDNA4
// WMMA, twice along the inputs. Each half of the wave holds half of every row.
#define LANES 32
#ifndef INSTRUCTION
#define INSTRUCTION(a, b, sums) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as_short8(a), as_short8(b), sums)
#endif
typedef uint8 OperandA, OperandB;
typedef float8 Sums;

INLINE int column_of(int sharer, int column) { return 8 * sharer + column; }
INLINE uint8 make_a(const uint4* pieces, int lane) { return (uint8)(pieces[0], pieces[1]); }
INLINE uint8 load_b(local const uint4* rows, int lane) {
  return (uint8)(PIECE(rows, lane % 16, lane / 16 * 2), PIECE(rows, lane % 16, lane / 16 * 2 + 1));
}
INLINE Sums multiply_tiles(uint8 a, uint8 b, Sums sums) {
  return INSTRUCTION(b.hi, a.hi, INSTRUCTION(b.lo, a.lo, sums));
}

#elif !UNIT_NVIDIA
// A lane holds a whole row of A.
#define LANES 16
typedef uint16 OperandA;
typedef float16 Sums;

INLINE int column_of(int sharer, int column) { return column; }

#if UNIT_XMX
// DPAS, for the even inputs and then the odd ones, and twice along B. A lane holds two inputs of each row of B.
#define IN_WAVES __attribute__((intel_reqd_sub_group_size(LANES)))
#ifndef INSTRUCTION
#define INSTRUCTION(a, b, sums) intel_sub_group_bf16_bf16_matrix_mad_k16(as_short8(a), as_int8(b), sums)
#endif
typedef uint16 OperandB;

INLINE uint16 make_a(const uint4* pieces, int lane) {
  const uint16 pairs = (uint16)(pieces[0], pieces[1], pieces[2], pieces[3]);
  return (uint16)((pairs.even & 0xFFFF) | pairs.odd << 16, pairs.even >> 16 | (pairs.odd & 0xFFFF0000u));
}
INLINE uint16 load_b(local const uint4* rows, int lane) {
  uint16 pairs;
  EACH (row, 16) ((uint*)&pairs)[row] = ((local const uint*)&PIECE(rows, row, 0))[lane];
  return pairs;
}
INLINE float8 multiply_eight(uint16 a, uint8 b, float8 sums) {
  return INSTRUCTION(as_ushort16(b).odd, a.hi, INSTRUCTION(as_ushort16(b).even, a.lo, sums));
}
INLINE Sums multiply_tiles(uint16 a, uint16 b, Sums sums) {
  return (Sums)(multiply_eight(a, b.lo, sums.lo), multiply_eight(a, b.hi, sums.hi));
}

#else
// Plain arithmetic, with which any device can run the kernels over this interface.
typedef local const uint4* OperandB;

INLINE uint16 make_a(const uint4* pieces, int lane) { return (uint16)(pieces[0], pieces[1], pieces[2], pieces[3]); }
INLINE OperandB load_b(local const uint4* rows, int lane) { return rows; }
static __attribute__((noinline)) Sums multiply_tiles(uint16 a, OperandB b, Sums sums) {
#pragma unroll 1
  for (int i = 0; i < 4 * 16; ++i) {
    SUM(sums, 0, i / 4) =
        add_products(widen_bf16(((uint4*)&a)[i % 4]), widen_bf16(PIECE(b, i / 4, i % 4)), SUM(sums, 0, i / 4));
  }
  return sums;
}
#endif
#endif

#ifndef IN_WAVES
#define IN_WAVES
#endif

INLINE int own_lane(void) { return (uint)get_local_id(0) % LANES; }
INLINE int own_wave(void) { return (uint)get_local_id(0) / LANES; }

INLINE uint4 round_octet(float8 values) {
  uint4 pairs;
#if HAS_PTX
  EACH (i, 4) {
    uint pair;
    __asm__("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(pair)
            : "f"(((float*)&values)[2 * i + 1]), "f"(((float*)&values)[2 * i]));
    ((uint*)&pairs)[i] = pair;
  }
#else
  const uint8 bits = as_uint8(values);
  const uint8 rounded = values != values ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
  pairs = rounded.even >> 16 | (rounded.odd & 0xFFFF0000u);
#endif
  return pairs;
}

// The sum or the highest of a value that each sharer of a row has.
INLINE float over_sharers(float value, int lane, bool takes_highest) {
#if SHARERS > 1
  EACH (i, SHARERS / 2) {
    const float other = as_float(EXCHANGE(as_uint(value), lane, SHARER_STEP << i));
    value = takes_highest ? fmax(value, other) : value + other;
  }
#endif
  return value;
}

// The sums against 32 rows of B, as a chunk of A.
INLINE OperandA sums_as_a(const Sums* sums, int lane) {
  uint4 pieces[LANE_ROWS * LANE_PIECES];
  EACH (piece, LANE_ROWS * LANE_PIECES) {
    float8 values;
    EACH (i, 8) {
      const int place = piece % LANE_PIECES * 8 + i;
      ((float*)&values)[i] = SUM(sums[place / LANE_COLUMNS], piece / LANE_PIECES, place % LANE_COLUMNS);
    }
    pieces[piece] = round_octet(values);
  }
  return make_a(pieces, lane);
}

// Which of those rows gives this input of the chunk.
INLINE int row_for_input(uint input) {
  return input / LANE_COLUMNS % 2 * 16 + column_of(input / (2 * LANE_COLUMNS), input % LANE_COLUMNS);
}

#if defined(ENTRY_test_matrix_unit)
// `operands` holds 16 rows of X, 32 of Y and 16 of Z. Each wave writes a tile of its own: X times Y, that times Z
// twice, and each row less its highest.
IN_WAVES KERNEL test_matrix_unit(global const uint4* operands, global float* tiles) {
  local uint4 rows[48 * ROW_PIECES];
  SHARED_LOOP (i, 48 * 4) PIECE(rows, i / 4 < 32 ? row_for_input(i / 4) : i / 4, i % 4) = operands[16 * 4 + i];
  barrier(CLK_LOCAL_MEM_FENCE);
  const int lane = own_lane();
  uint4 pieces[LANE_ROWS * LANE_PIECES];
  EACH (i, LANE_ROWS * LANE_PIECES)
    pieces[i] = operands[4 * row_of(lane, i / LANE_PIECES) + sharer_of(lane) * LANE_PIECES + i % LANE_PIECES];
  const OperandA x = make_a(pieces, lane);
  Sums first[2];
  EACH (i, 2) first[i] = multiply_tiles(x, load_b(rows + 16 * i * ROW_PIECES, lane), 0);
  const OperandA a = sums_as_a(first, lane);
  const OperandB z = load_b(rows + 32 * ROW_PIECES, lane);
  const Sums sums = multiply_tiles(a, z, multiply_tiles(a, z, 0));
  EACH (row, LANE_ROWS) {
    float highest = -INFINITY;
    EACH (i, LANE_COLUMNS) highest = fmax(highest, SUM(sums, row, i));
    highest = over_sharers(highest, lane, true);
    EACH (i, LANE_COLUMNS)
      tiles[own_wave() * 256 + 16 * row_of(lane, row) + column_of(sharer_of(lane), i)] = SUM(sums, row, i) - highest;
  }
}
#endif
