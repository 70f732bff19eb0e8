// How the GEMMs on matrix units share out a tile, and what becomes of its sums. A work-group takes OUTPUTS by ROWS, and
// each of its waves some strips of that for all the rows. The even rows of a strip are one A and the odd rows another,
// so that a lane ends up with both sums of a pair.
//
// Where there are too few tiles, work-groups split the inputs, and leave their sums in `parts` as [split][row][output].
// No sum depends on the tile.

INLINE global float2* part_at(struct GemmArgs args, global float2* parts, int split, int row) {
  return parts + ((size_t)split * args.rows + row) * args.piece.strips * (kStripRows / 2);
}

#if defined(OUTPUTS)
#define WAVE_STRIPS (OUTPUTS / kStripRows / (GROUP / LANES))
#define LANE_PAIRS (WAVE_STRIPS * LANE_ROWS)

INLINE int own_strip(int strip) { return get_group_id(1) * (OUTPUTS / kStripRows) + own_wave() * WAVE_STRIPS + strip; }

INLINE void finish_tiles(struct GemmArgs args, struct Work work, global const int* routes,
                         global const uchar* own_strips[WAVE_STRIPS], Sums sums[ROWS / 16][2 * WAVE_STRIPS],
                         MATRIX(output), global float2* parts) {
  const int lane = own_lane();
  float4 constants[LANE_PAIRS];
  int columns[LANE_PAIRS];
  EACH (pair, LANE_PAIRS) {
    const int row = 2 * row_of(lane, pair % LANE_ROWS);
    constants[pair] = constants_of(args, own_strips[pair / LANE_ROWS], row);
    columns[pair] = output_column(args, own_strip(pair / LANE_ROWS), row);
  }
  // A loop that stays rolled keeps the code short, and takes each 16 rows' sums from the same registers.
#pragma unroll 1
  for (int first = 0; first < work.count; first += 16) {
    int rows[LANE_COLUMNS];
    float2 held[LANE_COLUMNS][LANE_PAIRS];
    EACH (i, LANE_COLUMNS) {
      rows[i] = output_row(args, work, routes, first + column_of(sharer_of(lane), i));
      EACH (pair, LANE_PAIRS)
        held[i][pair] = get_num_groups(2) == 1 ? held_pair(args, columns[pair], ROW(output, rows[i])) : 0;
    }
    EACH (i, LANE_COLUMNS) {
      EACH (pair, LANE_PAIRS) {
        if (first + column_of(sharer_of(lane), i) >= work.count || columns[pair] >= args.strips.outputs) continue;
        const int tile = pair / LANE_ROWS * 2;
        const float2 both =
            (float2)(SUM(sums[0][tile], pair % LANE_ROWS, i), SUM(sums[0][tile + 1], pair % LANE_ROWS, i));
        if (get_num_groups(2) == 1) {
          store_pair(args, columns[pair], both, constants[pair], held[i][pair], ROW(output, rows[i]));
        } else {
          part_at(args, parts, get_group_id(2), rows[i])[(columns[pair] - output_column(args, 0, 0)) / 2] = both;
        }
      }
    }
    EACH (down, ROWS / 16 - 1) {
      EACH (tile, 2 * WAVE_STRIPS) sums[down][tile] = sums[down + 1][tile];
    }
  }
}
#endif

#if defined(ENTRY_add_splits)
#define SPLIT_BATCH 16

// An item takes a pair of outputs of one row, and has all its loads on their way together.
KERNEL add_splits(GEMM_PARAMETERS) {
  const int row = get_group_id(0);
  const int pair = get_group_id(1) * GROUP + get_local_id(0);
  const struct Work work = {0, row, 1};
  const struct Ending ending =
      load_ending(args, work, weights, 2 * pair / kStripRows, 2 * pair % kStripRows, ROW(output, row));
  if (ending.column >= args.strips.outputs) return;
  const int splits = ceil_div(args.strips.chunks, args.split_chunks);
  float2 total = 0;
  for (int first = 0; first < splits; first += SPLIT_BATCH) {
    float2 own[SPLIT_BATCH];
    EACH (i, SPLIT_BATCH) own[i] = part_at(args, parts, min(first + i, splits - 1), row)[pair];
    end_loads();
    EACH (i, SPLIT_BATCH) total += first + i < splits ? own[i] : 0;
  }
  finish_pair(args, ending, total, ROW(output, row));
}
#endif
