// The GEMM for many rows, which arithmetic bounds. A work-group takes a tile of OUTPUTS by ROWS. For each chunk, one
// item decodes each row of the weights and one fetches each row of input, into local memory as [input][row]. Then the
// items, as a square of 16 by 16, each multiply ITEM_ROWS neighbouring rows by QUADS runs of four outputs, 64 apart.
// Every sum goes through the inputs in order, whatever the tile.

#define SIDE 16
#define ITEM_ROWS (ROWS / SIDE)
#define QUADS (OUTPUTS / (4 * SIDE))

INLINE void store_column(float8 values, local float* to, int stride) {
  to[0] = values.s0, to[stride] = values.s1, to[2 * stride] = values.s2, to[3 * stride] = values.s3;
  to[4 * stride] = values.s4, to[5 * stride] = values.s5, to[6 * stride] = values.s6, to[7 * stride] = values.s7;
}

KERNEL gemm_tiles(GEMM_PARAMETERS) {
  local float decoded[kChunk][OUTPUTS] ALIGNED;
  local float fetched[kChunk][ROWS] ALIGNED;
  const struct Work work = find_work(args, routes, starts, slots);
  const int item = get_local_id(0);
  const int first_strip = get_group_id(1) * (OUTPUTS / kStripRows);
  global const uchar* strip = strip_at(args, work, weights, first_strip + item / kStripRows);
  global const float* own_input =
      ROW(input, output_row(args, work, routes, max(item - OUTPUTS, 0)) / args.pairs_an_input);
  const int first_row = item / SIDE * ITEM_ROWS;

  float4 sums[ITEM_ROWS][QUADS] = {{0}};
  for (int chunk = 0; chunk < chunks_of(args, work); ++chunk) {
    if (item < OUTPUTS) {
      struct Codes codes;
      load_codes(&codes, args.strips, strip, chunk, item % kStripRows);
      EACH (octet, kChunk / kOctet) {
        store_column(in_units(decode_octet(&codes, octet), true) * codes.scales[octet * kOctet / RUN],
                     &decoded[octet * kOctet][item], OUTPUTS);
      }
    } else if (item < OUTPUTS + ROWS) {
      float8 x[kChunk / kOctet];
      EACH (octet, kChunk / kOctet) x[octet] = load_octet(own_input + chunk * kChunk + octet * kOctet);
      EACH (octet, kChunk / kOctet) store_column(x[octet], &fetched[octet * kOctet][item - OUTPUTS], ROWS);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (first_row < work.count) {
#pragma unroll 4
      for (int k = 0; k < kChunk; ++k) {
        float4 w[QUADS];
        EACH (quad, QUADS) w[quad] = ((local const float4*)decoded[k])[quad * SIDE + item % SIDE];
        EACH (row, ITEM_ROWS) {
          EACH (quad, QUADS) sums[row][quad] = fma(w[quad], (float4)(fetched[k][first_row + row]), sums[row][quad]);
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // A loop that stays rolled keeps the code short, and takes each row's sums from the same registers.
#pragma unroll 1
  for (int row = first_row; row < min(first_row + ITEM_ROWS, work.count); ++row) {
    global float* to = ROW(output, output_row(args, work, routes, row));
    EACH (quad, QUADS) {
      const int column = 4 * (quad * SIDE + item % SIDE);
      const int own_strip = first_strip + column / kStripRows;
      finish_pair(args, load_ending(args, work, weights, own_strip, column % kStripRows, to), sums[0][quad].lo, to);
      finish_pair(args, load_ending(args, work, weights, own_strip, column % kStripRows + 2, to), sums[0][quad].hi, to);
      EACH (next, ITEM_ROWS - 1) sums[next][quad] = sums[next + 1][quad];
    }
  }
}
