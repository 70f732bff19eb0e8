// The GEMM on matrix units. A work-group takes a tile of OUTPUTS by ROWS, and DEPTH chunks a step. Each item decodes
// one chunk of one row of the weights and rounds some octets of input, both to bf16, into local memory as [chunk][row].
// While the waves multiply those, the next step's loads are on their way. Decoding bounds many rows, and the latency of
// a step few. Every sum goes through the chunks in order, whatever the tile.

#define DEPTH (GROUP / OUTPUTS)
#define OCTETS (kChunk / kOctet)
#define ITEM_OCTETS (ROWS * DEPTH * OCTETS / GROUP)
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) < (b) ? (b) : (a))
// The waves, as a grid over the tile. A small tile leaves some of them idle.
#define WAVES_DOWN SMALLER(ROWS / 16, LANES == 16 ? 4 : 2)
#define WAVES_ACROSS SMALLER(OUTPUTS / 16, GROUP / LANES / WAVES_DOWN)
#define TILES_DOWN (ROWS / 16 / WAVES_DOWN)
#define TILES_ACROSS (OUTPUTS / 16 / WAVES_ACROSS)
#define CHUNK_PIECES ((OUTPUTS + ROWS) * ROW_PIECES)
#define FINISHED_STRIDE (OUTPUTS + 2)

INLINE uint4 round_octet(float8 values) {
  uint4 pairs;
#if UNIT_NVIDIA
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

// What an item brings to one step. Chunks past the last repeat it.
struct Loaded {
  struct Codes codes;
  float8 octets[ITEM_OCTETS];
};

INLINE void load_step(struct Loaded* loaded, struct Strips strips, global const uchar* strip, global const float* input,
                      int first_chunk) {
  const int item = get_local_id(0);
  load_codes(&loaded->codes, strips, strip, min(first_chunk + item / OUTPUTS, strips.chunks - 1), item % kStripRows);
  EACH (i, ITEM_OCTETS) {
    const int octet = first_chunk * OCTETS + i * (GROUP / ROWS) + item % (GROUP / ROWS);
    loaded->octets[i] = load_octet(input + min(octet, strips.chunks * OCTETS - 1) * kOctet);
  }
}

INLINE void store_step(const struct Loaded* loaded, local uint4* staged) {
  const int item = get_local_id(0);
  EACH (octet, OCTETS) {
    const float8 weights =
        in_units(decode_octet(&loaded->codes, octet), true) * loaded->codes.scales[octet * kOctet / RUN];
    PIECE(staged + item / OUTPUTS * CHUNK_PIECES, item % OUTPUTS, octet) = round_octet(weights);
  }
  EACH (i, ITEM_OCTETS) {
    const int octet = i * (GROUP / ROWS) + item % (GROUP / ROWS);
    PIECE(staged + octet / OCTETS * CHUNK_PIECES, OUTPUTS + item / (GROUP / ROWS), octet % OCTETS) =
        round_octet(loaded->octets[i]);
  }
}

IN_WAVES KERNEL gemm_matrix(GEMM_PARAMETERS) {
  local uint4 staged[LARGER(DEPTH * CHUNK_PIECES, 4 * WAVES_DOWN * FINISHED_STRIDE)];
  const struct Work work = find_work(args, routes, starts, slots);
  const int item = get_local_id(0);
  const int lane = item % LANES;
  const int first_output = item / LANES % WAVES_ACROSS * TILES_ACROSS * 16;
  const int down = item / LANES / WAVES_ACROSS;
  const int first_strip = get_group_id(1) * (OUTPUTS / kStripRows);
  global const uchar* strip = strip_at(args, work, weights, first_strip + item % OUTPUTS / kStripRows);
  global const float* own_input =
      ROW(input, output_row(args, work, routes, item / (GROUP / ROWS)) / args.pairs_an_input);
  const int chunks = chunks_of(args, work);

  // The waves take turns at 16 rows, so that a tile with few leaves each of them little to do.
  Sums sums[TILES_DOWN][TILES_ACROSS];
  EACH (i, TILES_DOWN * TILES_ACROSS) sums[i / TILES_ACROSS][i % TILES_ACROSS] = 0;
  struct Loaded loaded;
  load_step(&loaded, args.strips, strip, own_input, 0);
  for (int first = 0; first < chunks; first += DEPTH) {
    store_step(&loaded, staged);
    barrier(CLK_LOCAL_MEM_FENCE);
    load_step(&loaded, args.strips, strip, own_input, first + DEPTH);
    for (int chunk = 0; down < WAVES_DOWN && chunk < min(DEPTH, chunks - first); ++chunk) {
      local const uint4* rows = staged + chunk * CHUNK_PIECES;
      OperandA a[TILES_ACROSS];
      EACH (i, TILES_ACROSS) a[i] = load_a(&PIECE(rows, first_output + 16 * i, 0), lane);
      EACH (j, TILES_DOWN) {
        const int first_row = (j * WAVES_DOWN + down) * 16;
        if (first_row < work.count) {
          const OperandB b = load_b(&PIECE(rows, OUTPUTS + first_row, 0), lane);
          EACH (i, TILES_ACROSS) sums[j][i] = multiply_tiles(a[i], b, sums[j][i]);
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // Each unit leaves its sums in other lanes, so they pass through local memory as [row][output], a turn at a time.
  local float* finished = (local float*)staged;
#pragma unroll 1
  for (int first_row = 0; first_row < work.count; first_row += 16 * WAVES_DOWN) {
    EACH (i, TILES_ACROSS) {
      EACH (sum, SUMS) {
        if (down < WAVES_DOWN)
          finished[(16 * down + column_of(lane, sum)) * FINISHED_STRIDE + first_output + 16 * i + row_of(lane, sum)] =
              sum_at(sums[0][i], sum);
      }
      EACH (j, TILES_DOWN - 1) sums[j][i] = sums[j + 1][i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP (pair, min(16 * WAVES_DOWN, work.count - first_row) * (OUTPUTS / 2)) {
      const int row = pair / (OUTPUTS / 2);
      const int column = pair % (OUTPUTS / 2) * 2;
      finish_pair(args, work, weights, first_strip + column / kStripRows, column % kStripRows,
                  *(local const float2*)&finished[row * FINISHED_STRIDE + column],
                  ROW(output, output_row(args, work, routes, first_row + row)));
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
