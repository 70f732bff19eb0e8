// What every kernel starts with. The host defines GROUP, the size of its work-groups, and the constants of ops/.

// No kernel returns before a barrier, even with all its items: PoCL 3 then takes later branches for uniform ones.

// Multiplies and adds are fused only where the code says so, and so all tiles give the same bits.
#pragma OPENCL FP_CONTRACT OFF

#if HALVES
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
#if SUB_GROUPS && !defined(cl_intel_subgroups)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(32)))

#define MATRIX(name) global float *name, struct View name##_view
#define ROW(name, row) (name + name##_view.offset + (size_t)(row) * name##_view.stride)

// Unrolled, which keeps private arrays in registers.
#ifdef ON_CPU  // where unrolled loops take twice as long to compile
#define EACH(index, count) for (int index = 0; index < (count); ++index)
#else
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
#endif
// The work-items of a group take turns at the indices below `count`.
#define SHARED_LOOP(index, count) for (int index = get_local_id(0); index < (count); index += GROUP)

INLINE int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

INLINE float add_products(float8 a, float8 b, float sum) {
  sum = fma(a.s3, b.s3, fma(a.s2, b.s2, fma(a.s1, b.s1, fma(a.s0, b.s0, sum))));
  return fma(a.s7, b.s7, fma(a.s6, b.s6, fma(a.s5, b.s5, fma(a.s4, b.s4, sum))));
}

// Rows start on multiples of 16 bytes only.
INLINE float8 load_octet(global const float* at) {
  return (float8)(((global const float4*)at)[0], ((global const float4*)at)[1]);
}

// Keeps the loads before it together. A compiler would move each to its use, and wait for memory again and again.
INLINE void end_loads(void) { mem_fence(CLK_LOCAL_MEM_FENCE); }

// Orders floats as numbers above 0, with NaN highest.
INLINE uint key_of(float value) {
  const uint bits = as_uint(value + 0.0f);
  return isnan(value) ? UINT_MAX : (bits >> 31 == 0 ? bits | 0x80000000u : ~bits);
}

INLINE float value_of(uint key) { return as_float(key >> 31 == 0 ? ~key : key & 0x7FFFFFFFu); }

// Both comparisons keep NaN.
INLINE float gated(struct GatingArgs gating, float gate, float up) {
  gate = gate > gating.limit ? gating.limit : gate;
  up = up < -gating.limit ? -gating.limit : (up > gating.limit ? gating.limit : up);
  return gate / (1 + exp(-gating.alpha * (gate + gating.cubic * gate * gate * gate))) * (up + gating.offset);
}

INLINE struct RowPlace place_of(global const int* step, struct StepPlaces places, int row) {
  return ((global const struct RowPlace*)(step + places.rows))[row];
}

struct Tile {
  int run;
  int first;
  int count;  // may be 0 or less
};

// Cuts some runs of things into tiles of `size`. Run r starts at starts[r] * `each`, and has the tiles from that
// over `size`, plus r, on. That leaves room for all of it, and needs no list.
INLINE struct Tile find_tile(global const int* starts, int runs, int each, int size, int index) {
  struct Tile tile = {0, 0, 0};
  for (int end = runs; tile.run + 1 < end;) {
    const int middle = (tile.run + end) / 2;
    const bool is_past = starts[middle] * each / size + middle > index;
    end = is_past ? middle : end;
    tile.run = is_past ? tile.run : middle;
  }
  tile.first = starts[tile.run] * each % size + (index - tile.run) * size;
  tile.count = min(size, starts[tile.run + 1] * each - tile.first);
  return tile;
}

// Reductions over a work-group, in a fixed order. All of its items call them, and `scratch` is GROUP + 16 long.
#define REDUCTION_SCRATCH(name) local uint name[GROUP + 16]
#if SUB_GROUPS
#define DEFINE_REDUCTION(name, type, combine, over_sub_group)                                      \
  INLINE type name(type value, local uint* scratch) {                                              \
    value = over_sub_group(value);                                                                 \
    if (get_sub_group_local_id() == 0) scratch[get_sub_group_id()] = as_uint(value);               \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                  \
    value = as_##type(scratch[0]);                                                                 \
    for (uint i = 1; i < get_num_sub_groups(); ++i) value = combine(value, as_##type(scratch[i])); \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                  \
    return value;                                                                                  \
  }
#else
#define DEFINE_REDUCTION(name, type, combine, over_sub_group)                                    \
  INLINE type name(type value, local uint* scratch) {                                            \
    const int item = get_local_id(0);                                                            \
    scratch[item] = as_uint(value);                                                              \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                \
    if (item < 16) {                                                                             \
      for (int i = 16; i < GROUP; i += 16) value = combine(value, as_##type(scratch[item + i])); \
      scratch[GROUP + item] = as_uint(value);                                                    \
    }                                                                                            \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                \
    value = as_##type(scratch[GROUP]);                                                           \
    for (int i = 1; i < 16; ++i) value = combine(value, as_##type(scratch[GROUP + i]));          \
    return value;                                                                                \
  }
#endif

INLINE float add(float a, float b) { return a + b; }
DEFINE_REDUCTION(group_sum, float, add, sub_group_reduce_add)
DEFINE_REDUCTION(group_max, uint, max, sub_group_reduce_max)

struct Best {
  uint key;
  int index;
};

// Of equals, the first.
INLINE struct Best group_best(struct Best own, local uint* scratch) {
  struct Best best;
  best.key = group_max(own.key, scratch);
  best.index = ~group_max(own.key == best.key ? ~(uint)own.index : 0u, scratch);
  return best;
}

INLINE void offer(struct Best* best, uint key, int index) {
  best->index = key > best->key ? index : best->index;
  best->key = max(best->key, key);
}

enum { kBatch = GROUP / 16 };  // values that an item loads together

// 1 / sqrt(mean(x^2) + epsilon)
INLINE float norm_factor(global const float* values, int count, float epsilon, local uint* scratch) {
  float squares = 0;
  for (int first = get_local_id(0); first < count; first += kBatch * GROUP) {
    float own[kBatch];
    EACH (i, kBatch) own[i] = first + i * GROUP < count ? values[first + i * GROUP] : 0;
    end_loads();
    EACH (i, kBatch) squares = fma(own[i], own[i], squares);
  }
  return 1 / sqrt(group_sum(squares, scratch) / count + epsilon);
}
