// The MoE routers of ops/routing.h: choosing each token's experts, sorting the pairs by expert, and the weighted sum of
// their outputs. Top-k ranks each expert against all others in local memory, which takes the square of their count but
// needs no sort.

#if defined(ENTRY_choose)
// How many of the keys come before this one.
INLINE int rank_of(local const uint* keys, int count, int index) {
  const uint own = keys[index];
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) rank += keys[i] > own || (keys[i] == own && i < index);
  return rank;
}

INLINE float score_of(struct RoutingArgs args, float logit, float highest) {
  return args.is_softmax ? exp(logit - highest) : 1 / (1 + exp(-logit));
}

// A work-group takes a token. An expert's place among the choices is its rank.
KERNEL choose(struct RoutingArgs args, MATRIX(logits), global const float* bias, global int* choices,
              global float* weights) {
  REDUCTION_SCRATCH(scratch);
  local uint keys[MOST_EXPERTS];
  local uint group_keys[MOST_CHOICES];
  local float chosen[MOST_CHOICES];
  const int item = get_local_id(0);
  const int first_pair = get_group_id(0) * args.top_k;
  global const float* own = ROW(logits, get_group_id(0));
  uint best = 0;
  SHARED_LOOP (expert, args.experts) {
    best = max(best, key_of(own[expert]));
    keys[expert] = key_of((args.is_softmax ? own[expert] : score_of(args, own[expert], 0)) + bias[expert]);
  }
  const float highest = value_of(group_max(best, scratch));

  const int members = args.experts / args.groups;
  const bool drops_groups = args.kept_groups < args.groups;
  if (drops_groups && item < args.groups) {
    uint2 top = 0;
    for (int i = 0; i < members; ++i) {
      const uint key = keys[item * members + i];
      top = (uint2)(max(top.x, key), max(top.y, min(top.x, key)));
    }
    group_keys[item] = key_of(value_of(top.x) + value_of(top.y));
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  float total = 0;
  SHARED_LOOP (expert, args.experts) {
    if (drops_groups && rank_of(group_keys, args.groups, expert / members) >= args.kept_groups) keys[expert] = 0;
    total += score_of(args, own[expert], highest);
  }
  total = group_sum(total, scratch);

  SHARED_LOOP (expert, args.experts) {
    const int place = rank_of(keys, args.experts, expert);
    if (place >= args.top_k) continue;
    choices[first_pair + place] = expert;
    chosen[place] = score_of(args, own[expert], highest);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item >= args.top_k) return;
  float sum = 1e-20f;
  for (int place = 0; place < args.top_k; ++place) sum += chosen[place];
  weights[first_pair + item] = chosen[item] / (args.renormalizes ? sum : (args.is_softmax ? total : 1)) * args.factor;
}
#endif

#if defined(ENTRY_choose_all)
KERNEL choose_all(int top_k, global int* choices) {
  SHARED_LOOP (place, top_k) choices[get_group_id(0) * top_k + place] = place;
}
#endif

#if defined(ENTRY_sort_pairs)
// A work-group takes an expert. Its pairs may land in any order, since no row's bits depend on its neighbours.
KERNEL sort_pairs(global const int* choices, int pairs, global int* sorted, global int* starts) {
  local int next;
  const int expert = get_group_id(0);
  if (get_local_id(0) == 0) next = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  int before = 0;
  SHARED_LOOP (pair, pairs) before += choices[pair] < expert;
  atomic_add(&next, before);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) starts[expert] = next;
  barrier(CLK_LOCAL_MEM_FENCE);
  SHARED_LOOP (pair, pairs) {
    if (choices[pair] == expert) sorted[atomic_inc(&next)] = pair;
  }
}
#endif

#if defined(ENTRY_combine)
KERNEL combine(MATRIX(pair_outputs), MATRIX(output), int columns, global const float* weights, int top_k, int adds) {
  const int token = get_group_id(0);
  const int column = get_group_id(1) * GROUP + get_local_id(0);
  if (column >= columns) return;
  float sum = adds ? ROW(output, token)[column] : 0;
#pragma unroll 4
  for (int pair = token * top_k; pair < (token + 1) * top_k; ++pair)
    sum = fma(weights[pair], ROW(pair_outputs, pair)[column], sum);
  ROW(output, token)[column] = sum;
}
#endif
