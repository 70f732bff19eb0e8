// One interface to the matrix units of all vendors. The host picks an instance by its UNIT_ macro.
//
// A wave of LANES neighbouring work-items multiplies 16 rows of A by 16 rows of B, over a chunk of 32 inputs in bf16.
// Both lie in local memory, each row as four pieces of 16 bytes, ROW_PIECES apart. An instance may take the inputs in
// any order that is the same for both. It defines:
//
//   load_a(), load_b()      a lane's share of an operand
//   multiply_tiles()        adds the products to the lane's SUMS; the whole wave calls it
//   row_of(), column_of()   the rows of A and of B that one of those sums belongs to
//
// Tests put a model of the vendor's instruction in the place of INSTRUCTION.

#define SUMS (256 / LANES)
// Padding keeps the lanes of a load in different banks, and for NVIDIA's a swizzle does.
#if UNIT_NVIDIA
#define PIECE(rows, row, piece) (rows)[(row) * ROW_PIECES + ((piece) ^ (row) / 2 % 4)]
#else
#define PIECE(rows, row, piece) (rows)[(row) * ROW_PIECES + (piece)]
#endif

#if UNIT_NVIDIA
// mma.m16n8k16, twice along the inputs and twice along B.
#define LANES 32
#define ROW_PIECES 4
#ifndef INSTRUCTION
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
#endif
typedef uint8 OperandA, OperandB;
typedef float8 Sums;

INLINE uint8 load_a(local const uint4* rows, int lane) {
  return (uint8)(PIECE(rows, lane / 4, lane % 4), PIECE(rows, lane / 4 + 8, lane % 4));
}
#define load_b load_a
INLINE Sums multiply_tiles(uint8 a, uint8 b, Sums sums) {
  return (Sums)(INSTRUCTION(a.s2637, b.s23, INSTRUCTION(a.s0415, b.s01, sums.lo)),
                INSTRUCTION(a.s2637, b.s67, INSTRUCTION(a.s0415, b.s45, sums.hi)));
}
INLINE int row_of(int lane, int sum) { return lane / 4 + sum / 2 % 2 * 8; }
INLINE int column_of(int lane, int sum) { return sum / 4 * 8 + lane % 4 * 2 + sum % 2; }

#elif UNIT_CDNA || UNIT_CDNA4
// MFMA, which takes half a chunk before CDNA4.
#define LANES 64
#define ROW_PIECES 5
#if !defined(INSTRUCTION) && UNIT_CDNA4
typedef __bf16 Bf16x8 __attribute__((ext_vector_type(8)));
#define INSTRUCTION(a, b, sums) \
  __builtin_amdgcn_mfma_f32_16x16x32_bf16(__builtin_astype(a, Bf16x8), __builtin_astype(b, Bf16x8), sums, 0, 0, 0)
#elif !defined(INSTRUCTION)
#define INSTRUCTION(a, b, sums) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_short4(a), as_short4(b), sums, 0, 0, 0)
#endif
typedef uint4 OperandA, OperandB;
typedef float4 Sums;

INLINE uint4 load_a(local const uint4* rows, int lane) { return PIECE(rows, lane % 16, lane / 16); }
#define load_b load_a
INLINE Sums multiply_tiles(uint4 a, uint4 b, Sums sums) {
#if UNIT_CDNA4
  return INSTRUCTION(a, b, sums);
#else
  return INSTRUCTION(a.hi, b.hi, INSTRUCTION(a.lo, b.lo, sums));
#endif
}
INLINE int row_of(int lane, int sum) { return lane / 16 * 4 + sum; }
INLINE int column_of(int lane, int sum) { return lane % 16; }

#elif UNIT_RDNA3
// WMMA, twice along the inputs. Both halves of the wave hold whole rows.
#define LANES 32
#define ROW_PIECES 5
#ifndef INSTRUCTION
#define INSTRUCTION(a, b, sums) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_short16(a), as_short16(b), sums)
#endif
typedef uint16 OperandA, OperandB;
typedef float8 Sums;

INLINE uint16 load_a(local const uint4* rows, int lane) {
  local const uint4* row = &PIECE(rows, lane % 16, 0);
  return (uint16)(row[0], row[1], row[2], row[3]);
}
#define load_b load_a
INLINE Sums multiply_tiles(uint16 a, uint16 b, Sums sums) {
  return INSTRUCTION(a.hi, b.hi, INSTRUCTION(a.lo, b.lo, sums));
}
INLINE int row_of(int lane, int sum) { return 2 * sum + lane / 16; }
INLINE int column_of(int lane, int sum) { return lane % 16; }

#elif UNIT_RDNA4
// WMMA, twice along the inputs. Each half of the wave holds half of every row.
#define LANES 32
#define ROW_PIECES 5
#ifndef INSTRUCTION
#define INSTRUCTION(a, b, sums) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as_short8(a), as_short8(b), sums)
#endif
typedef uint8 OperandA, OperandB;
typedef float8 Sums;

INLINE uint8 load_a(local const uint4* rows, int lane) {
  return (uint8)(PIECE(rows, lane % 16, lane / 16), PIECE(rows, lane % 16, 2 + lane / 16));
}
#define load_b load_a
INLINE Sums multiply_tiles(uint8 a, uint8 b, Sums sums) {
  return INSTRUCTION(a.hi, b.hi, INSTRUCTION(a.lo, b.lo, sums));
}
INLINE int row_of(int lane, int sum) { return lane / 16 * 8 + sum; }
INLINE int column_of(int lane, int sum) { return lane % 16; }

#elif UNIT_XMX
// DPAS, twice along the inputs and twice along A. A lane holds one input of each row of A, and a whole row of B.
#define LANES 16
#define ROW_PIECES 5
#define IN_WAVES __attribute__((intel_reqd_sub_group_size(LANES)))
#ifndef INSTRUCTION
#define INSTRUCTION(a, b, sums) intel_sub_group_bf16_bf16_matrix_mad_k16(as_short8(a), as_int8(b), sums)
#endif
typedef struct {
  ushort16 halves[2];
} OperandA;
typedef uint16 OperandB;
typedef float16 Sums;

INLINE OperandA load_a(local const uint4* rows, int lane) {
  OperandA a;
  EACH (i, 32) ((ushort*)a.halves)[i] = ((local const ushort*)&PIECE(rows, i % 16, i / 16 * 2))[lane];
  return a;
}
INLINE uint16 load_b(local const uint4* rows, int lane) {
  local const uint4* row = &PIECE(rows, lane, 0);
  return (uint16)(row[0], row[1], row[2], row[3]);
}
INLINE Sums multiply_tiles(OperandA a, uint16 b, Sums sums) {
  return (Sums)(INSTRUCTION(a.halves[1].lo, b.hi, INSTRUCTION(a.halves[0].lo, b.lo, sums.lo)),
                INSTRUCTION(a.halves[1].hi, b.hi, INSTRUCTION(a.halves[0].hi, b.lo, sums.hi)));
}
INLINE int row_of(int lane, int sum) { return sum; }
INLINE int column_of(int lane, int sum) { return lane; }

#else
// Plain arithmetic, with which any device can run the kernels over this interface.
#define LANES 32
#define ROW_PIECES 4
typedef local const uint4 *OperandA, *OperandB;
typedef float8 Sums;

INLINE OperandA load_a(local const uint4* rows, int lane) { return &PIECE(rows, lane / 16 * 8, 0); }
INLINE OperandB load_b(local const uint4* rows, int lane) { return &PIECE(rows, lane % 16, 0); }
INLINE Sums multiply_tiles(OperandA a, OperandB b, Sums sums) {
  float* each = (float*)&sums;
#pragma unroll 1
  for (int i = 0; i < 4 * SUMS; ++i)
    each[i / 4] = add_products(widen_bf16(PIECE(a, i / 4, i % 4)), widen_bf16(b[i % 4]), each[i / 4]);
  return sums;
}
INLINE int row_of(int lane, int sum) { return lane / 16 * 8 + sum; }
INLINE int column_of(int lane, int sum) { return lane % 16; }
#endif

#ifndef IN_WAVES
#define IN_WAVES
#endif

INLINE float sum_at(Sums sums, int sum) { return ((const float*)&sums)[sum]; }

#if defined(ENTRY_test_matrix_unit)
// Each wave multiplies the 16 rows of A by the 16 of B that follow them, twice, and writes a tile of its own.
IN_WAVES KERNEL test_matrix_unit(global const uint4* operands, global float* tiles) {
  local uint4 rows[32 * ROW_PIECES];
  SHARED_LOOP (i, 32 * 4) PIECE(rows, i / 4, i % 4) = operands[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  const int lane = get_local_id(0) % LANES;
  const OperandA a = load_a(rows, lane);
  const OperandB b = load_b(&PIECE(rows, 16, 0), lane);
  const Sums sums = multiply_tiles(a, b, multiply_tiles(a, b, 0));
  global float* tile = tiles + get_local_id(0) / LANES * 256;
  EACH (i, SUMS) tile[16 * row_of(lane, i) + column_of(lane, i)] = sum_at(sums, i);
}
#endif
