// Attention over the pages of kv_cache.cl, for every kind of layer. A token's keys may be split over work-groups, which
// leave their parts as [token][head][split][padded sums, the highest score, the total weight].
//
// It is an online softmax in fp32, with the heads of a GQA group sharing each read. Every token reads its keys for
// itself, so those reads bound prefill as well as decode.

#define NO_SCORE (-FLT_MAX)

// What one KV head of a token may see: a run of positions, or whole blocks, of which one may go past the token.
struct Keys {
  struct RowPlace place;
  int first;
  int count;
  global const int* blocks;
};

INLINE struct Keys keys_of(struct AttentionArgs args, global const int* step, global const int* kept, int row,
                           int kv_head) {
  struct Keys keys;
  keys.place = place_of(step, args.step, row);
  keys.first = args.window == 0 ? 0 : max(0, keys.place.position + 1 - args.window);
  if (args.chunked) keys.first = keys.place.position / args.window * args.window;
  // From here on it stands for the last key that is seen.
  if (args.both_ways) keys.place.position = max(keys.place.position, keys.place.open_keys - 1);
  keys.count = keys.place.position + 1 - keys.first;
  keys.blocks = kept;
  if (args.index_dim > 0) {
    keys.count = min(args.kept_blocks, keys.place.position / args.block + 1) * args.block;
    keys.blocks += ((size_t)row * args.kv_heads + kv_head) * args.kept_blocks;
  }
  return keys;
}

INLINE int position_of(struct AttentionArgs args, struct Keys keys, int key) {
  return args.index_dim > 0 ? keys.blocks[key / args.block] * args.block + key % args.block : keys.first + key;
}

INLINE int part_floats(struct AttentionArgs args) { return (args.octets + 1) * kOctet; }

INLINE global float* part_of(struct AttentionArgs args, global float* parts, int row, int head, int split) {
  return parts + (((size_t)row * args.heads + head) * args.splits + split) * part_floats(args);
}

INLINE float finish(struct AttentionArgs args, global const float* constants, int head, float sum, float highest,
                    float total) {
  if (args.sinks_at >= 0) total += exp(constants[args.sinks_at + head] - highest);
  return sum / total * args.value_scale;
}

#define ATTEND_PARAMETERS \
  ATTENTION_PARAMETERS, global const int *kept, global const float *constants, global float *parts, MATRIX(output)

#if defined(ENTRY_attend)
#define STRIPES 8
// Loads that are on their way together, as registers allow.
#define BATCH (QUERIES == 1 ? 16 : 4)

// A work-group takes QUERIES heads of one GQA group, and tiles of GROUP keys. Each item scores one key for all
// those heads. Then the items regroup by octets of the values, whose keys `lanes` of them share.
// `own_queries` is [octet][head].
KERNEL attend(ATTEND_PARAMETERS, local float8* own_queries) {
  local float weights[GROUP][QUERIES] ALIGNED;
  local float maxima[STRIPES][QUERIES] ALIGNED;
  local int slots[GROUP];
  local float lane_sums[GROUP][kOctet + 1];
  const int item = get_local_id(0);
  const int row = get_group_id(0);
  const int sharers = args.heads / args.kv_heads;
  const int kv_head = (int)get_group_id(1) / ceil_div(sharers, QUERIES);
  const int first_head = kv_head * sharers + (int)get_group_id(1) % ceil_div(sharers, QUERIES) * QUERIES;
  const int heads = min(QUERIES, (kv_head + 1) * sharers - first_head);
  const struct Keys keys = keys_of(args, step, kept, row, kv_head);
  const int share = ceil_div(keys.count, args.splits * GROUP) * GROUP;
  const int end = min(keys.count, ((int)get_group_id(2) + 1) * share);
  const int lanes = 1 << (31 - clz(GROUP / args.octets));
  const int value_octet = (args.value_heads + kv_head) * args.octets + min(item / lanes, args.octets - 1);

  SHARED_LOOP (i, args.octets * QUERIES) {
    own_queries[i] =
        load_octet(query_of(args, queries, row, first_head + min(i % QUERIES, heads - 1)) + i / QUERIES * kOctet);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  float highest[QUERIES];
  float totals[QUERIES] = {0};
  float8 sums[QUERIES] = {0};
  EACH (q, QUERIES) highest[q] = NO_SCORE;
  for (int first = get_group_id(2) * share; first < end; first += GROUP) {
    // What lies past a token may be anything, so hidden keys read its own slot, and weigh nothing.
    const int position = first + item < end ? position_of(args, keys, first + item) : INT_MAX;
    const bool is_seen = position <= keys.place.position;
    const int slot = slots[item] = slot_of(args, step, keys.place, min(position, keys.place.position));
    float scores[QUERIES] = {0};
    for (int octet = 0; octet < (is_seen ? args.octets : 0); octet += BATCH) {
      float8 key[BATCH];
      EACH (i, BATCH)
        key[i] =
            load_cached(cached(args, cache, KV, slot, kv_head * args.octets + min(octet + i, args.octets - 1)), KV);
      end_loads();
      EACH (i, BATCH) {
        if (octet + i < args.octets) {
          EACH (q, QUERIES) scores[q] = add_products(own_queries[(octet + i) * QUERIES + q], key[i], scores[q]);
        }
      }
    }
    EACH (q, QUERIES)
      weights[item][q] = scores[q] = is_seen ? scores[q] * (args.score_scale * args.key_scale) : NO_SCORE;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < STRIPES * QUERIES) {
      float most = NO_SCORE;
      for (int key = item / QUERIES; key < GROUP; key += STRIPES) most = fmax(most, weights[key][item % QUERIES]);
      maxima[item / QUERIES][item % QUERIES] = most;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH (q, QUERIES) {
      const float before = highest[q];
      EACH (stripe, STRIPES) highest[q] = fmax(highest[q], maxima[stripe][q]);
      const float2 factors = exp((float2)(before, scores[q]) - highest[q]);
      totals[q] *= factors.x;
      sums[q] *= factors.x;
      weights[item][q] = is_seen ? factors.y : 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int key = item % lanes; key < min(GROUP, end - first); key += BATCH * lanes) {
      float8 value[BATCH];
      EACH (i, BATCH)
        value[i] = load_cached(cached(args, cache, KV, slots[(key + i * lanes) % GROUP], value_octet), KV);
      end_loads();
      EACH (i, BATCH) {
        if (key + i * lanes < GROUP) {
          EACH (q, QUERIES) {
            totals[q] += weights[key + i * lanes][q];
            sums[q] = fma((float8)(weights[key + i * lanes][q]), value[i], sums[q]);
          }
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // Each turn moves the next head's sums to the front, so that they stay in registers.
  for (int head = first_head; head < first_head + heads; ++head) {
    vstore8(sums[0], 0, lane_sums[item]);
    lane_sums[item][kOctet] = totals[0];
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED_LOOP (channel, args.head_dim) {
      float2 both = 0;
      for (int lane = 0; lane < lanes; ++lane)
        both += (float2)(lane_sums[channel / kOctet * lanes + lane][channel % kOctet], lane_sums[lane][kOctet]);
      if (args.splits == 1) {
        ROW(output, row)[head * args.head_dim + channel] = finish(args, constants, head, both.x, highest[0], both.y);
      } else {
        global float* part = part_of(args, parts, row, head, get_group_id(2));
        part[channel] = both.x;
        if (channel == 0) vstore2((float2)(highest[0], both.y), 0, part + args.octets * kOctet);
      }
    }
    EACH (q, QUERIES - 1) sums[q] = sums[q + 1], totals[q] = totals[q + 1], highest[q] = highest[q + 1];
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
#endif

#if defined(ENTRY_attend_plainly)
// The emulation: an item takes a head, one key at a time, and leaves it as a single part.
KERNEL attend_plainly(ATTEND_PARAMETERS) {
  const int row = get_group_id(0);
  const int head = get_group_id(1) * GROUP + get_local_id(0);
  if (head >= args.heads) return;
  const int kv_head = head / (args.heads / args.kv_heads);
  const struct Keys keys = keys_of(args, step, kept, row, kv_head);
  global const float* query = query_of(args, queries, row, head);
  global float8* sums = (global float8*)part_of(args, parts, row, head, 0);
  for (int octet = 0; octet < args.octets; ++octet) sums[octet] = 0;
  float highest = NO_SCORE;
  float total = 0;
  for (int key = 0; key < keys.count; ++key) {
    const int position = position_of(args, keys, key);
    if (position > keys.place.position) continue;
    const int slot = slot_of(args, step, keys.place, position);
    float8 products = 0;
    for (int octet = 0; octet < args.octets; ++octet) {
      products += load_octet(query + octet * kOctet) *
                  load_cached(cached(args, cache, KV, slot, kv_head * args.octets + octet), KV);
    }
    const float score = add_products(products, args.score_scale * args.key_scale, 0);
    const float2 factors = exp((float2)(highest, score) - fmax(highest, score));
    highest = fmax(highest, score);
    total = total * factors.x + factors.y;
    for (int octet = 0; octet < args.octets; ++octet) {
      global const uchar* value = cached(args, cache, KV, slot, (args.value_heads + kv_head) * args.octets + octet);
      sums[octet] = sums[octet] * factors.x + load_cached(value, KV) * factors.y;
    }
  }
  vstore2((float2)(highest, total), 0, (global float*)(sums + args.octets));
}
#endif

#if defined(ENTRY_merge_parts)
// A work-group takes a head of a token. It has an item for each split, and waits for memory as seldom as it can.
KERNEL merge_parts(ATTEND_PARAMETERS) {
  local float2 softmaxes[GROUP];
  const int head = get_group_id(1);
  global const float* first = part_of(args, parts, get_group_id(0), head, 0);
  const int item = get_local_id(0);
  if (item < args.splits) softmaxes[item] = vload2(0, first + item * part_floats(args) + args.octets * kOctet);
  barrier(CLK_LOCAL_MEM_FENCE);
  float highest = NO_SCORE;
  for (int split = 0; split < args.splits; ++split) highest = fmax(highest, softmaxes[split].x);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item < args.splits) softmaxes[item].x = exp(softmaxes[item].x - highest);
  barrier(CLK_LOCAL_MEM_FENCE);
  SHARED_LOOP (channel, args.head_dim) {
    float2 both = 0;
    for (int split = 0; split < args.splits; split += kBatch) {
      float sums[kBatch];
      EACH (i, kBatch) sums[i] = first[min(split + i, args.splits - 1) * part_floats(args) + channel];
      end_loads();
      EACH (i, kBatch) {
        if (split + i < args.splits) both += (float2)(sums[i], softmaxes[split + i].y) * softmaxes[split + i].x;
      }
    }
    global float* to = ROW(output, get_group_id(0)) + head * args.head_dim;
    to[channel] = finish(args, constants, head, both.x, highest, both.y);
  }
}
#endif
