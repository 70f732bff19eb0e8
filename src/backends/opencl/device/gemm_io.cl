// Which rows a work-group of a GEMM takes, ROWS at most, and what becomes of its sums.

// `routes` holds each pair's expert if ROWS is 1. Otherwise it holds the pairs, sorted by expert from `starts` on.
// `slots` says where each expert's weights are, or holds -1. `parts` is for the GEMMs of wave_tiles.cl.
#define GEMM_PARAMETERS                                                                                       \
  struct GemmArgs args, global const uchar *weights, MATRIX(input), MATRIX(output), global const int *routes, \
      global const int *starts, global const int *slots, global float2 *parts

struct Work {
  int slot;  // in the piece
  int first;
  int count;  // may be 0
};

INLINE struct Work find_work(struct GemmArgs args, global const int* routes, global const int* starts,
                             global const int* slots) {
  const int tile = get_group_id(0);
  struct Work work = {0, tile * ROWS, min(ROWS, args.rows - tile * ROWS)};
  if (args.experts == 0) return work;
  int expert = 0;
  if (ROWS == 1) {
    expert = routes[tile];
  } else {
    const struct Tile pairs = find_tile(starts, args.experts, 1, ROWS, tile);
    expert = pairs.run, work.first = pairs.first, work.count = pairs.count;
  }
  work.slot = slots[expert] - args.piece.first_slot;
  const struct Work none = {0, 0, 0};
  return work.count > 0 && work.slot >= 0 && work.slot < args.piece.slots ? work : none;
}

INLINE int chunks_of(struct GemmArgs args, struct Work work) { return work.count > 0 ? args.strips.chunks : 0; }

// Rows past the last repeat it.
INLINE int output_row(struct GemmArgs args, struct Work work, global const int* routes, int row) {
  const int place = work.first + min(row, max(work.count - 1, 0));
  return args.experts > 0 && ROWS > 1 ? routes[place] : place;
}

// So do strips.
INLINE global const uchar* strip_at(struct GemmArgs args, struct Work work, global const uchar* weights, int strip) {
  return weights + ((size_t)work.slot * args.piece.strips + min(strip, args.piece.strips - 1)) * args.strips.bytes;
}

// The rest is for two neighbours in a strip, from the even `row` on.

// It is past the outputs if they are.
INLINE int output_column(struct GemmArgs args, int strip, int row) {
  return strip < args.piece.strips ? (args.piece.first_strip + strip) * kStripRows + row : args.strips.outputs;
}

INLINE float4 constants_of(struct GemmArgs args, global const uchar* strip, int row) {
  return ((global const float4*)(strip + args.strips.constants_at))[row / 2];
}

// What the outputs are added to. A slice of a matrix may start at any column.
INLINE float2 held_pair(struct GemmArgs args, int column, global const float* output) {
  const int last = args.strips.outputs - 1;
  return args.accumulates && column <= last ? (float2)(output[column], output[min(column + 1, last)]) : -0.0f;
}

INLINE void store_pair(struct GemmArgs args, int column, float2 sums, float4 constants, float2 held,
                       global float* output) {
  const float2 values = held + fma(sums, constants.even, constants.odd);
  if (args.gates) {
    output[column / 2] = gated(args.gating, values.x, values.y);
  } else {
    output[column] = values.x;
    if (column + 1 < args.strips.outputs) output[column + 1] = values.y;
  }
}

// What store_pair() needs besides the sums, for kernels that load it early.
struct Ending {
  int column;
  float4 constants;
  float2 held;
};

INLINE struct Ending load_ending(struct GemmArgs args, struct Work work, global const uchar* weights, int strip,
                                 int row, global const float* output) {
  const int column = output_column(args, strip, row);
  const struct Ending ending = {column, constants_of(args, strip_at(args, work, weights, strip), row),
                                held_pair(args, column, output)};
  return ending;
}

INLINE void finish_pair(struct GemmArgs args, struct Ending ending, float2 sums, global float* output) {
  if (ending.column < args.strips.outputs) store_pair(args, ending.column, sums, ending.constants, ending.held, output);
}
