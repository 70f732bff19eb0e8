// Attention on matrix units. The queries of a KV head are numbered by token and then by head. A work-group takes a tile
// of one sequence's, 16 for each wave, against tiles of KEYS keys, which all of them share in local memory: the keys as
// [chunk of channels][key], and the values transposed, as [chunk of keys][channel]. The host defines the CHUNKS of a
// head.
//
// It is an online softmax in powers of two. Queries and weights are rounded to bf16, and stay in registers. Reading
// local memory bounds prefill, and reading the cache decode.

#define QUERIES (16 * GROUP / LANES)
#define KEYS (CHUNKS <= SHARERS ? 64 : 32)
#define KEY_CHUNK_PIECES (KEYS * ROW_PIECES)
#define VALUE_CHUNK_PIECES (CHUNKS * kChunk * ROW_PIECES + 4)
// An item brings two neighbouring tokens to a tile, and of those every OCTET_STEP-th octet.
#define OCTET_STEP (GROUP / (KEYS / 2))
#define FETCHES ((4 * CHUNKS + OCTET_STEP - 1) / OCTET_STEP)

// The keys, and then the values, of both tokens.
struct Fetched {
  uint4 pieces[FETCHES][2][2];
};

// What lies outside the `keys` may be anything, so those places repeat a token within, and weigh nothing.
INLINE void fetch_tile(struct Fetched* fetched, struct AttentionArgs args, global const int* step, global uchar* cache,
                       struct RowPlace place, int kv_head, int2 keys, int first) {
  const uint item = get_local_id(0);
  EACH (token, 2) {
    const int slot = slot_of(args, step, place, clamp(first + 2 * (int)(item % (KEYS / 2)) + token, keys.x, keys.y));
    EACH (i, FETCHES) {
      const int octet = min((int)(item / (KEYS / 2)) + i * OCTET_STEP, args.octets - 1);
      EACH (side, 2) {
        global const uchar* at =
            cached(args, cache, KV, slot, (side * args.value_heads + kv_head) * args.octets + octet);
        if (KV == ELEMENT_BF16) fetched->pieces[i][side][token] = *(global const uint4*)at;
        if (KV == ELEMENT_E4M3) fetched->pieces[i][side][token].lo = *(global const uint2*)at;
      }
    }
  }
}

INLINE uint4 in_bf16(uint4 fetched) {
  return KV == ELEMENT_BF16 ? fetched : round_octet(widen_cached_bytes(fetched.lo));
}

// Octets past the head repeat its last, and meet zeros in the queries.
INLINE void store_tile(const struct Fetched* fetched, local uint4* keys, local uint4* values) {
  const uint item = get_local_id(0);
  const uint key = 2 * (item % (KEYS / 2));
  EACH (i, FETCHES) {
    const uint octet = item / (KEYS / 2) + i * OCTET_STEP;
    if (4 * CHUNKS % OCTET_STEP != 0 && octet >= 4 * CHUNKS) continue;
    EACH (token, 2) {
      const uint row = key / kChunk * kChunk + row_for_input(key % kChunk + token);
      PIECE(keys + octet / 4 * KEY_CHUNK_PIECES, row, octet % 4) = in_bf16(fetched->pieces[i][0][token]);
    }
    const uint4 low = in_bf16(fetched->pieces[i][1][0]);
    const uint4 high = in_bf16(fetched->pieces[i][1][1]);
    const uint8 pairs = (uint8)((low & 0xFFFF) | high << 16, low >> 16 | (high & 0xFFFF0000u)).s04152637;
    EACH (channel, kOctet) {
      local uint4* piece =
          &PIECE(values + key / kChunk * VALUE_CHUNK_PIECES, octet * kOctet + channel, key / kOctet % 4);
      ((local uint*)piece)[key % kOctet / 2] = ((const uint*)&pairs)[channel];
    }
  }
}

// The first and the last position that a token sees.
INLINE int2 seen_by(struct AttentionArgs args, global const int* step, int row) {
  const struct Keys keys = keys_of(args, step, 0, row, 0);
  return (int2)(keys.first, keys.place.position);
}

IN_WAVES KERNEL attend_on_matrix(ATTEND_PARAMETERS) {
  local uint4 keys[CHUNKS * KEY_CHUNK_PIECES];
  local uint4 values[KEYS / kChunk * VALUE_CHUNK_PIECES];
  const int lane = own_lane();
  const int group = args.heads / args.kv_heads;
  const int kv_head = get_group_id(0);
  // Later tiles see more keys, so they start first.
  const struct Tile tile =
      find_tile(step + args.step.starts, args.step.sequences, group, QUERIES, get_num_groups(1) - 1 - get_group_id(1));
  const int first_query = tile.count > 0 ? tile.first : 0;
  const int last_query = first_query + max(tile.count - 1, 0);
  const struct RowPlace place = place_of(step, args.step, first_query / group);
  const int2 of_first = seen_by(args, step, first_query / group);
  const int2 of_last = seen_by(args, step, last_query / group);
  const int2 of_any = (int2)(of_first.x, of_last.y);
  const int origin = of_any.x / KEYS * KEYS;
  const int share = ceil_div(of_any.y + 1 - origin, args.splits * KEYS) * KEYS;
  const int begin = origin + (int)get_group_id(2) * share;
  const int end = tile.count > 0 ? min(of_any.y + 1, begin + share) : 0;
  const bool has_queries = 16 * own_wave() < tile.count;

  struct Fetched fetched;
  fetch_tile(&fetched, args, step, cache, place, kv_head, of_any, begin);
  int own[LANE_ROWS];
  int2 seen[LANE_ROWS];
  EACH (row, LANE_ROWS) {
    own[row] = min(first_query + 16 * own_wave() + row_of(lane, row), last_query);
    seen[row] = seen_by(args, step, own[row] / group);
  }
  OperandA own_queries[CHUNKS];
  EACH (chunk, CHUNKS) {
    uint4 pieces[LANE_ROWS * LANE_PIECES];
    EACH (i, LANE_ROWS * LANE_PIECES) {
      const int query = own[i / LANE_PIECES];
      const int octet = 4 * chunk + sharer_of(lane) * LANE_PIECES + i % LANE_PIECES;
      global const float* from = query_of(args, queries, query / group, kv_head * group + query % group);
      pieces[i] = round_octet(octet < args.octets ? load_octet(from + octet * kOctet) : 0);
    }
    own_queries[chunk] = make_a(pieces, lane);
  }

  const float scale = args.score_scale * args.key_scale * M_LOG2E_F;
  float highest[LANE_ROWS];
  float totals[LANE_ROWS];
  Sums sums[2 * CHUNKS];
  EACH (row, LANE_ROWS) highest[row] = NO_SCORE, totals[row] = 0;
  EACH (i, 2 * CHUNKS) sums[i] = 0;
#pragma unroll 1
  for (int first = begin; first < end; first += KEYS) {
    store_tile(&fetched, keys, values);
    fetch_tile(&fetched, args, step, cache, place, kv_head, of_any, first + KEYS < end ? first + KEYS : first);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (has_queries) {
      Sums scores[KEYS / 16];
      EACH (i, KEYS / 16) scores[i] = 0;
      EACH (chunk, CHUNKS) {
        EACH (i, KEYS / 16) {
          const OperandB b = load_b(keys + chunk * KEY_CHUNK_PIECES + 16 * i * ROW_PIECES, lane);
          scores[i] = multiply_tiles(own_queries[chunk], b, scores[i]);
        }
      }
      EACH (i, KEYS / 16) scores[i] *= scale;
      if (first < of_last.x || first + KEYS - 1 > of_first.y) {
        EACH (row, LANE_ROWS) {
          EACH (i, KEYS / SHARERS) {
            const int position =
                first + i / (2 * LANE_COLUMNS) * kChunk + sharer_of(lane) * 2 * LANE_COLUMNS + i % (2 * LANE_COLUMNS);
            float* score = &SUM(scores[i / LANE_COLUMNS], row, i % LANE_COLUMNS);
            *score = position < seen[row].x || position > seen[row].y ? -INFINITY : *score;
          }
        }
      }
      EACH (row, LANE_ROWS) {
        float most = highest[row];
        EACH (i, KEYS / SHARERS) most = fmax(most, SUM(scores[i / LANE_COLUMNS], row, i % LANE_COLUMNS));
        most = over_sharers(most, lane, true);
        const float kept = native_exp2(highest[row] - most);
        highest[row] = most;
        totals[row] *= kept;
        EACH (i, KEYS / SHARERS) {
          float* score = &SUM(scores[i / LANE_COLUMNS], row, i % LANE_COLUMNS);
          totals[row] += * score = native_exp2(*score - most);
        }
        EACH (i, 2 * CHUNKS * LANE_COLUMNS) SUM(sums[i / LANE_COLUMNS], row, i % LANE_COLUMNS) *= kept;
      }
      EACH (chunk, KEYS / kChunk) {
        const OperandA weights = sums_as_a(scores + 2 * chunk, lane);
        EACH (i, 2 * CHUNKS) {
          const OperandB b = load_b(values + chunk * VALUE_CHUNK_PIECES + 16 * i * ROW_PIECES, lane);
          sums[i] = multiply_tiles(weights, b, sums[i]);
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  EACH (row, LANE_ROWS) {
    const float2 softmax = (float2)(highest[row] * M_LN2_F, over_sharers(totals[row], lane, false));
    const int head = kv_head * group + own[row] % group;
    global float* part = part_of(args, parts, own[row] / group, head, get_group_id(2));
    global float* to = args.splits == 1 ? ROW(output, own[row] / group) + head * args.head_dim : part;
    const float factor = args.splits == 1 ? finish(args, constants, head, 1, softmax.x, softmax.y) : 1;
    const bool is_real = 16 * own_wave() + row_of(lane, row) < tile.count;
    if (is_real && args.splits > 1 && sharer_of(lane) == 0) vstore2(softmax, 0, part + args.octets * kOctet);
    EACH (i, 2 * CHUNKS * LANE_COLUMNS) {
      const int channel = i / LANE_COLUMNS * 16 + column_of(sharer_of(lane), i % LANE_COLUMNS);
      if (is_real && channel < args.head_dim) to[channel] = SUM(sums[i / LANE_COLUMNS], row, i % LANE_COLUMNS) * factor;
    }
  }
}
