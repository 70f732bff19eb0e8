// Chooses the blocks that each KV head of each token sees. Dimension 0 counts those, from `first_row` on, and `keys`
// holds a row of max_blocks for each. A block's score is the highest dot product of the index query with its index
// keys, and reading those keys bounds the time.

#if defined(ENTRY_score_blocks)
// The work-groups of dimension 1 take turns at the blocks.
KERNEL score_blocks(ATTENTION_PARAMETERS, int first_row, global uint* keys) {
  REDUCTION_SCRATCH(scratch);
  const int row = first_row + get_group_id(0) / args.kv_heads;
  const struct RowPlace place = place_of(step, args.step, row);
  global const float* query = index_query_of(args, queries, row, get_group_id(0) % args.kv_heads);
  const int last_block = place.position / args.block;
  for (int block = get_group_id(1); block <= last_block; block += get_num_groups(1)) {
    uint best = 0;
    SHARED_LOOP (i, min(args.block, place.position + 1 - block * args.block)) {
      const int slot = slot_of(args, step, place, block * args.block + i);
      float score = 0;
#pragma unroll 4
      for (int octet = 0; octet < args.index_octets; ++octet) {
        score = add_products(load_octet(query + octet * kOctet),
                             load_cached(cached(args, cache + args.index_at, INDEX, slot, octet), INDEX), score);
      }
      best = max(best, key_of(last_block - block < args.local_blocks ? INFINITY : score));
    }
    best = group_max(best, scratch);
    if (get_local_id(0) == 0) keys[get_group_id(0) * args.max_blocks + block] = best;
  }
}
#endif

#if defined(ENTRY_keep_blocks)
// `kept` is [token][KV head][kept_blocks], the best first.
KERNEL keep_blocks(ATTENTION_PARAMETERS, int first_row, global uint* keys, global int* kept) {
  REDUCTION_SCRATCH(scratch);
  const int blocks = place_of(step, args.step, first_row + get_group_id(0) / args.kv_heads).position / args.block + 1;
  keys += get_group_id(0) * args.max_blocks;
  kept += (first_row * args.kv_heads + get_group_id(0)) * args.kept_blocks;
  for (int place = 0; place < min(args.kept_blocks, blocks); ++place) {
    struct Best own = {0, 0};
    SHARED_LOOP (block, blocks) offer(&own, keys[block], block);
    const int best = group_best(own, scratch).index;
    // No other item reads this key.
    if (best % GROUP == (int)get_local_id(0)) {
      keys[best] = 0;
      kept[place] = best;
    }
  }
}
#endif
