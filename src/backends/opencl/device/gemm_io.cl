// Which rows a work-group of a GEMM takes, ROWS at most, and what becomes of its sums.

// `routes` holds each pair's expert if ROWS is 1. Otherwise it holds the pairs, sorted by expert from `starts` on.
// `slots` says where each expert's weights are, or holds -1.
#define GEMM_PARAMETERS                                                                                       \
  struct GemmArgs args, global const uchar *weights, MATRIX(input), MATRIX(output), global const int *routes, \
      global const int *starts, global const int *slots

struct Work {
  int slot;  // in the piece
  int first;
  int count;  // may be 0
};

// Expert e has the tiles from starts[e] / ROWS + e on. That leaves room for all its pairs, and needs no list.
INLINE struct Work find_work(struct GemmArgs args, global const int* routes, global const int* starts,
                             global const int* slots) {
  const int tile = get_group_id(0);
  struct Work work = {0, tile * ROWS, min(ROWS, args.rows - tile * ROWS)};
  if (args.experts == 0) return work;
  int expert = 0;
  if (ROWS == 1) {
    expert = routes[tile];
  } else {
    for (int end = args.experts; expert + 1 < end;) {
      const int middle = (expert + end) / 2;
      const bool is_past = starts[middle] / ROWS + middle > tile;
      end = is_past ? middle : end;
      expert = is_past ? expert : middle;
    }
    work.first = starts[expert] % ROWS + (tile - expert) * ROWS;
    work.count = min(ROWS, starts[expert + 1] - work.first);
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

// For two neighbours in a strip, from the even `row` on.
INLINE void finish_pair(struct GemmArgs args, struct Work work, global const uchar* weights, int strip, int row,
                        float2 sums, global float* output) {
  const int column = (args.piece.first_strip + strip) * kStripRows + row;
  if (strip >= args.piece.strips || column >= args.strips.outputs) return;
  const float4 constants =
      ((global const float4*)(strip_at(args, work, weights, strip) + args.strips.constants_at))[row / 2];
  const float2 values = fma(sums, constants.even, constants.odd);
  if (args.gates) {
    output[column / 2] = gated(args.gating, values.x, values.y);
    return;
  }
  output[column] = args.accumulates ? output[column] + values.x : values.x;
  if (column + 1 < args.strips.outputs)
    output[column + 1] = args.accumulates ? output[column + 1] + values.y : values.y;
}
