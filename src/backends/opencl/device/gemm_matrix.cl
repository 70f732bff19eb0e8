// The GEMM on matrix units in bf16, over the tiles of wave_tiles.cl. A wave decodes its weights straight into operands.
// The input passes through local memory, as [chunk][row], a stage of chunks at a time. The next weights and the next
// stage are on their way meanwhile. Decoding bounds a few rows, and the matrix unit many.

#define OCTETS (kChunk / kOctet)
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) < (b) ? (b) : (a))

#if defined(ENTRY_gemm_matrix)
// A lane loads at least 16 bytes of a row at once: a span of octets, which lasts it some turns. The input is put in
// the order in which those turns take it.
#define SPAN LARGER(LANE_PIECES, BITS < 8 ? 4 : 16 / BITS)
#define TURNS (SPAN / LANE_PIECES)
// In chunks. Local memory bounds a stage, and so do the registers that hold a step's weights.
#define CHUNK_WORDS (2 * LANE_PAIRS * LANE_PIECES * (BITS == 6 ? 8 : BITS) / 4)
#define STAGE SMALLER(ROWS > 64 ? 2 : 4 / LANE_PIECES, LARGER(1, 32 / CHUNK_WORDS))
#define STEP LARGER(TURNS, STAGE)
#define CHUNK_PIECES (ROWS * ROW_PIECES + 8 / STAGE)
#define ROW_ITEMS (STAGE * OCTETS)
#define FETCHES ((ROWS * ROW_ITEMS + GROUP - 1) / GROUP)
#define HALF_ROWS 64

#if HAS_PTX && ELEMENT == ELEMENT_INT4
// Two weights at a time, which lie four apart. Each code takes the last bits of a bf16 of 128.
#define IS_INTERLEAVED 1
INLINE uint fma_pairs(uint a, uint b, uint c) {
  uint result;
  __asm__("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

INLINE uint4 decode_piece(const struct Codes* codes, int octet) {
  const float scale = codes->scales[octet * kOctet / RUN];
  const uint high = as_uint(scale) & 0xFFFF0000u;
  const uint2 scales =
      round_octet((float8)((float2)(as_float(high)), (float2)(scale - as_float(high)), (float4)(0))).lo;
  const uint centre = 0xC300C300u + codes->zeros[octet * kOctet / RUN] * 0x10001u;
  uint4 pairs;
  EACH (i, 4) {
    uint pair;
    __asm__("lop3.b32 %0, %1, 0x000F000F, 0x43004300, 0xEA;" : "=r"(pair) : "r"(codes->words[octet] >> 4 * i));
    pair = fma_pairs(pair, 0x3F803F80u, centre);
    ((uint*)&pairs)[i] =
        fma_pairs(pair, scales.x, SCALE == ELEMENT_BF16 ? 0x80008000u : fma_pairs(pair, scales.y, 0x80008000u));
  }
  return pairs;
}
#else
#define IS_INTERLEAVED 0
INLINE uint4 decode_piece(const struct Codes* codes, int octet) {
  if (ELEMENT == ELEMENT_BF16) return vload4(octet, codes->words);
  const float8 values = in_units(decode_octet(codes, octet), true);
  return round_octet(BITS > 8 ? values : values * codes->scales[octet * kOctet / RUN]);
}
#endif

// A lane's weights for a step. Spans past the last repeat it, and meet zeros.
struct StepWeights {
  struct PairSpan spans[STEP / TURNS][LANE_PAIRS];
};

INLINE void load_weights(struct StepWeights* step, struct Strips strips, global const uchar* own_strips[WAVE_STRIPS],
                         int first_chunk, int lane) {
  EACH (span, STEP / TURNS) {
    const int octet = (first_chunk + span * TURNS) * OCTETS + sharer_of(lane) * SPAN;
    EACH (pair, LANE_PAIRS) {
      load_pair_span(&step->spans[span][pair], strips, own_strips[pair / LANE_ROWS],
                     min(octet, strips.chunks * OCTETS - SPAN), SPAN, row_of(lane, pair % LANE_ROWS));
    }
  }
}

// What an item brings to a stage: one octet of several rows. Neighbouring items take the nearest octets.
#if NARROW_INPUT
typedef uint4 Fetched;
INLINE uint4 fetch(global const float* row, int octet) { return ((global const uint4*)row)[octet]; }
INLINE uint4 as_piece(uint4 pairs) { return IS_INTERLEAVED ? as_uint4(as_ushort8(pairs).s04152637) : pairs; }
#else
typedef float8 Fetched;
INLINE float8 fetch(global const float* row, int octet) { return load_octet(row + octet * kOctet); }
INLINE uint4 as_piece(float8 values) { return round_octet(IS_INTERLEAVED ? values.s04152637 : values); }
#endif

struct Fetcher {
  int octet;  // from the start of a step, for its first stage
  int chunk;  // these three are places in the stage
  int piece;
  int row;
  global const float* input;
  uint rows[FETCHES];  // where they start
};

INLINE struct Fetcher own_fetcher(void) {
  const uint turns = SMALLER(TURNS, STAGE);
  const uint place = (uint)get_local_id(0) % ROW_ITEMS;
  const int span = place / (turns * OCTETS);
  const int sharer = place / (turns * LANE_PIECES) % SHARERS;
  const int in_span = place % (turns * LANE_PIECES);
  struct Fetcher fetcher;
  fetcher.octet = (span * SHARERS + sharer) * SPAN + in_span;
  fetcher.chunk = span * turns + in_span / LANE_PIECES;
  fetcher.piece = sharer * LANE_PIECES + in_span % LANE_PIECES;
  fetcher.row = (uint)get_local_id(0) / ROW_ITEMS;
  return fetcher;
}

INLINE void fetch_stage(Fetched fetched[FETCHES], const struct Fetcher* fetcher, int first_chunk, int stage, int end) {
  const int octet = first_chunk * OCTETS + stage * STAGE * LANE_PIECES + fetcher->octet;
  EACH (i, FETCHES) fetched[i] = octet < end * OCTETS ? fetch(fetcher->input + fetcher->rows[i], octet) : (Fetched)(0);
}

INLINE void store_stage(const Fetched fetched[FETCHES], const struct Fetcher* fetcher, local uint4* to) {
  EACH (i, FETCHES) {
    const uint row = fetcher->row + i * (GROUP / ROW_ITEMS);
    if (ROWS * ROW_ITEMS >= GROUP || row < ROWS)
      PIECE(to + fetcher->chunk * CHUNK_PIECES, row, fetcher->piece) = as_piece(fetched[i]);
  }
}

INLINE void multiply_rows(const OperandA* a, local const uint4* rows, int first, int count,
                          Sums sums[ROWS / 16][2 * WAVE_STRIPS]) {
  EACH (i, count / 16) {
    const int down = first / 16 + i;
    const OperandB b = load_b(rows + 16 * down * ROW_PIECES, own_lane());
    EACH (tile, 2 * WAVE_STRIPS) sums[down][tile] = multiply_tiles(a[tile], b, sums[down][tile]);
  }
}

IN_WAVES KERNEL gemm_matrix(GEMM_PARAMETERS) {
  local uint4 stages[2][STAGE * CHUNK_PIECES];
  const struct Work work = find_work(args, routes, starts, slots);
  const int lane = own_lane();
  global const uchar* own_strips[WAVE_STRIPS];
  EACH (i, WAVE_STRIPS) own_strips[i] = strip_at(args, work, weights, own_strip(i));
  struct Fetcher fetcher = own_fetcher();
  fetcher.input = input;
  EACH (i, FETCHES) {
    const int row = output_row(args, work, routes, fetcher.row + i * (GROUP / ROW_ITEMS));
    fetcher.rows[i] = input_view.offset + (uint)(row / args.pairs_an_input) * input_view.stride;
  }
  const int begin = get_group_id(2) * args.split_chunks;
  const int end = min(begin + args.split_chunks, chunks_of(args, work));

  Sums sums[ROWS / 16][2 * WAVE_STRIPS] = {{0}};
  struct StepWeights next;
  Fetched fetched[FETCHES];
  load_weights(&next, args.strips, own_strips, begin, lane);
  fetch_stage(fetched, &fetcher, begin, 0, end);
  int side = 0;
#pragma unroll 1
  for (int first = begin; first < end; first += STEP) {
    struct Codes codes[STEP / TURNS][LANE_PAIRS][2];
    EACH (i, STEP / TURNS * LANE_PAIRS * 2) {
      const int pair = i / 2 % LANE_PAIRS;
      open_pair_span(&codes[i / 2 / LANE_PAIRS][pair][i % 2], &next.spans[i / 2 / LANE_PAIRS][pair], args.strips,
                     row_of(lane, pair % LANE_ROWS), i % 2, SPAN);
    }
    EACH (stage, STEP / STAGE) {
      store_stage(fetched, &fetcher, stages[side]);
      const bool is_last = stage == STEP / STAGE - 1;
      fetch_stage(fetched, &fetcher, is_last ? first + STEP : first, is_last ? 0 : stage + 1, end);
      if (stage == 0) load_weights(&next, args.strips, own_strips, first + STEP < end ? first + STEP : first, lane);
      barrier(CLK_LOCAL_MEM_FENCE);
      EACH (chunk, STAGE) {
        const int turn = stage * STAGE + chunk;
        OperandA a[2 * WAVE_STRIPS];
        EACH (tile, 2 * WAVE_STRIPS) {
          uint4 pieces[LANE_ROWS * LANE_PIECES];
          EACH (i, LANE_ROWS * LANE_PIECES) {
            pieces[i] = decode_piece(&codes[turn / TURNS][tile / 2 * LANE_ROWS + i / LANE_PIECES][tile % 2],
                                     turn % TURNS * LANE_PIECES + i % LANE_PIECES);
          }
          a[tile] = make_a(pieces, lane);
        }
        // An expert's last tile is often half empty. Elsewhere the branch would cost more than it saves.
        local const uint4* rows = stages[side] + chunk * CHUNK_PIECES;
        multiply_rows(a, rows, 0, SMALLER(ROWS, HALF_ROWS), sums);
        if (!EXPERTS || work.count > HALF_ROWS) multiply_rows(a, rows, HALF_ROWS, ROWS - HALF_ROWS, sums);
      }
      side ^= 1;
    }
  }

  finish_tiles(args, work, routes, own_strips, sums, output, output_view, parts);
}
#endif

#if defined(ENTRY_narrow_rows)
// Rounds the input once, for tiles that are tall enough to read it faster than the cache gives floats. It has the
// parameters of encode_rows.
KERNEL narrow_rows(MATRIX(input), int octets, global uint4* narrow, global const float2* scales) {
  const int octet = get_group_id(1) * GROUP + get_local_id(0);
  if (octet < octets)
    narrow[get_group_id(0) * octets + octet] = round_octet(load_octet(ROW(input, get_group_id(0)) + octet * kOctet));
}
#endif
