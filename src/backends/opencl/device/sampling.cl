// The sampling of ops/sampling.h, as kernels in the order below. Dimension 0 counts the step's outputs. Top-k and top-p
// are a radix select and the draw is an argmax with Gumbel noise, so nothing is sorted, and the passes over a row's
// logits bound the time.

struct Seen {
  int token;
  int generated;
  float bias;
};

struct Scored {
  int token;
  float logprob;
};

struct Scores {
  struct Scored chosen;
  int rank;
  int count;
  struct Scored likeliest[MOST_LOGPROBS];
};

// `raw` keeps the logit that each entry of the step's seen tokens had before it was changed.
#define SAMPLING_PARAMETERS                                                                                          \
  global const int *step, struct StepPlaces places, MATRIX(logits), int vocabulary, global struct DrawState *states, \
      global float *raw, global struct Scores *scores, global int *sampled

INLINE struct Draw draw_of(global const int* step, struct StepPlaces places) {
  return ((global const struct Draw*)(step + places.draws))[get_group_id(0)];
}

INLINE bool filters(struct Draw draw) {
  return draw.temperature > 0 && (draw.min_p > 0 || draw.top_k > 0 || draw.top_p < 1);
}

// NaN if any is not finite.
INLINE float highest_of(global const float* values, int count, local uint* scratch) {
  uint best = 0;
#pragma unroll 8
  SHARED_LOOP (i, count) best = max(best, isfinite(values[i]) ? key_of(values[i]) : UINT_MAX);
  return value_of(group_max(best, scratch));
}

#if defined(ENTRY_report)
KERNEL report(SAMPLING_PARAMETERS) {
  REDUCTION_SCRATCH(scratch);
  const struct Draw draw = draw_of(step, places);
  if (draw.logprobs < 0) vocabulary = 0;
  global const float* values = ROW(logits, get_group_id(0));
  global struct Scores* own = scores + get_group_id(0);
  const float highest = highest_of(values, vocabulary, scratch);
  const float target = values[max(draw.target, 0)];
  float total = 0;
  float above = 0;
#pragma unroll 8
  SHARED_LOOP (token, vocabulary) {
    total += exp(values[token] - highest);
    above += values[token] > target;
  }
  const float log_total = log(group_sum(total, scratch));
  above = group_sum(above, scratch);
  const int count = min(draw.logprobs, vocabulary);
  if (get_local_id(0) == 0 && vocabulary > 0) {
    states[get_group_id(0)].highest = highest;
    states[get_group_id(0)].log_total = log_total;
    own->chosen.token = draw.target;
    own->chosen.logprob = target - highest - log_total;
    own->rank = 1 + (int)above;
    own->count = count;
  }
  SHARED_LOOP (place, draw.listed < 0 ? 0 : count) {
    const int token = step[places.masks + draw.listed + place];
    const struct Scored scored = {token, values[token] - highest - log_total};
    own->likeliest[place] = scored;
  }
  const int searches = draw.listed < 0 ? count : 0;
  struct Best last = {UINT_MAX, -1};
  for (int place = 0; place < searches; ++place) {
    struct Best next = {0, 0};
#pragma unroll 8
    SHARED_LOOP (token, vocabulary) {
      const uint key = key_of(values[token]);
      offer(&next, key < last.key || (key == last.key && token > last.index) ? key : 0, token);
    }
    last = group_best(next, scratch);
    const struct Scored scored = {last.index, value_of(last.key) - highest - log_total};
    if (get_local_id(0) == 0) own->likeliest[place] = scored;
  }
}
#endif

#if defined(ENTRY_adjust)
INLINE bool is_allowed(global const int* step, struct StepPlaces places, struct Draw draw, int token) {
  return draw.mask < 0 || (step[places.masks + draw.mask + token / 32] >> token % 32 & 1) != 0;
}

INLINE float adjusted(struct Draw draw, struct Seen seen, float logit) {
  if (seen.bias == BANNED_LOGIT) return BANNED_LOGIT;
  logit += seen.bias;
  if (seen.generated < 0) return logit;
  logit = logit > 0 ? divide(logit, draw.repetition_penalty) : logit * draw.repetition_penalty;
  return seen.generated == 0 ? logit : logit - draw.frequency_penalty * seen.generated - draw.presence_penalty;
}

// The work-groups of dimension 1 share the tokens.
KERNEL adjust(SAMPLING_PARAMETERS) {
  const struct Draw draw = draw_of(step, places);
  global float* values = ROW(logits, get_group_id(0));
  const int first = get_group_id(1) * GROUP + get_local_id(0);
  const int stride = get_num_groups(1) * GROUP;
  for (int i = draw.first_seen + first; i < draw.end_seen; i += stride) {
    const struct Seen seen = ((global const struct Seen*)(step + places.seen))[i];
    if (seen.token < 0) continue;
    const bool allowed = is_allowed(step, places, draw, seen.token);
    const float logit = allowed ? values[seen.token] : MASKED_LOGIT;
    if (draw.logprobs >= 0) raw[i] = logit;
    if (allowed) values[seen.token] = adjusted(draw, seen, logit);
  }
  for (int token = first; draw.mask >= 0 && token < vocabulary; token += stride) {
    if (!is_allowed(step, places, draw, token)) values[token] = MASKED_LOGIT;
  }
}
#endif

#if defined(ENTRY_filter)
#define COPIES 8

// Finds the key of the lowest kept logit, a byte at a time: four passes count tokens for top-k, and four weigh them for
// top-p. Weights are integers, which add up alike in any order. An item looks after each of the 256 bins.
KERNEL filter(SAMPLING_PARAMETERS) {
  REDUCTION_SCRATCH(scratch);
  local uint amounts[GROUP][COPIES];
  local uint carries[GROUP];
  local ulong totals[GROUP];
  const struct Draw draw = draw_of(step, places);
  if (!filters(draw)) vocabulary = 0;
  const int item = get_local_id(0);
  global const float* values = ROW(logits, get_group_id(0));
  const float highest = highest_of(values, vocabulary, scratch);
  uint lowest = draw.min_p > 0 ? key_of(highest + draw.temperature * log(draw.min_p)) : 0;
  uint prefix = 0;
  ulong wanted = draw.top_k;
  for (int pass = draw.top_k > 0 ? 0 : 4; vocabulary > 0 && pass < (draw.top_p < 1 ? 8 : 4); ++pass) {
    const int shift = 24 - pass % 4 * 8;
    EACH (copy, COPIES) amounts[item][copy] = 0;
    carries[item] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int first = item; first < vocabulary; first += kOctet * GROUP) {
      uint keys[kOctet];
      EACH (i, kOctet) keys[i] = first + i * GROUP < vocabulary ? key_of(values[first + i * GROUP]) : 0;
      EACH (i, kOctet) {
        if (keys[i] == 0 || keys[i] < lowest || (shift < 24 && (keys[i] ^ prefix) >> shift >> 8 != 0)) continue;
        const uint amount =
            pass < 4 ? 1 : convert_uint_sat(fma(exp((value_of(keys[i]) - highest) / draw.temperature), 0x1p31f, 0.5f));
        const uint bin = keys[i] >> shift & 0xFF;
        if (amount > 0 && atomic_add(&amounts[bin][item % COPIES], amount) > UINT_MAX - amount)
          atomic_inc(&carries[bin]);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    ulong total = (ulong)carries[item] << 32;
    EACH (copy, COPIES) total += amounts[item][copy];
    totals[item] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (pass == 4) {
      total = 0;
      for (int bin = 0; bin < GROUP; ++bin) total += totals[bin];
      wanted = max(1ul, min(total, convert_ulong_sat(draw.top_p * total)));
    }
    uint bin = GROUP - 1;
    for (; bin > 0 && totals[bin] < wanted; --bin) wanted -= totals[bin];
    prefix = (shift == 24 ? 0 : prefix) | bin << shift;
    if (shift == 0) lowest = max(lowest, prefix);
  }
  if (item == 0) states[get_group_id(0)].lowest_key = lowest;
}
#endif

#if defined(ENTRY_draw_part)
INLINE float noisy(struct Draw draw, float logit, int token) {
  ulong bits = upsample(draw.noise_high, draw.noise_low) + (token + 1ul) * 0x9E3779B97F4A7C15ul;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ul;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBul;
  const float share = fmin(((uint)((bits ^ bits >> 31) >> 32) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
  return logit - draw.temperature * log(-log1p(-share));
}

// The work-groups of dimension 1 share the tokens. A logit that is not finite wins.
KERNEL draw_part(SAMPLING_PARAMETERS) {
  REDUCTION_SCRATCH(scratch);
  const struct Draw draw = draw_of(step, places);
  global const float* values = ROW(logits, get_group_id(0));
  global struct DrawState* state = states + get_group_id(0);
  const uint lowest = filters(draw) ? state->lowest_key : 0;
  struct Best own = {0, 0};
  for (int token = get_group_id(1) * GROUP + get_local_id(0); token < vocabulary; token += get_num_groups(1) * GROUP) {
    const float logit = values[token];
    if (!isfinite(logit)) {
      offer(&own, UINT_MAX, token);
    } else if (key_of(logit) >= lowest) {
      offer(&own, key_of(draw.temperature == 0 ? logit : noisy(draw, logit, token)), token);
    }
  }
  const struct Best best = group_best(own, scratch);
  if (get_local_id(0) > 0) return;
  state->keys[get_group_id(1)] = best.key;
  state->tokens[get_group_id(1)] = best.index;
}
#endif

#if defined(ENTRY_pick)
// An item takes each of the parts.
KERNEL pick(SAMPLING_PARAMETERS, int parts) {
  REDUCTION_SCRATCH(scratch);
  const struct Draw draw = draw_of(step, places);
  global const struct DrawState* state = states + get_group_id(0);
  const int part = min((int)get_local_id(0), parts - 1);
  const struct Best own = {state->keys[part], state->tokens[part]};
  const struct Best best = group_best(own, scratch);
  const bool scores_it = draw.logprobs >= 0 && draw.target < 0;
  uint entry = 0;  // of the token among those seen, from 1
  SHARED_LOOP (i, scores_it ? draw.end_seen - draw.first_seen : 0) {
    if (((global const struct Seen*)(step + places.seen))[draw.first_seen + i].token == best.index) entry = i + 1;
  }
  entry = group_max(entry, scratch);
  if (get_local_id(0) > 0) return;
  const bool fails = best.key == UINT_MAX || (draw.logprobs >= 0 && isnan(state->highest));
  sampled[get_group_id(0)] = fails ? NON_FINITE_LOGITS : best.index;
  if (!scores_it) return;
  const float logit = entry > 0 ? raw[draw.first_seen + entry - 1] : ROW(logits, get_group_id(0))[best.index];
  const struct Scored chosen = {best.index, logit - state->highest - state->log_total};
  scores[get_group_id(0)].chosen = chosen;
}
#endif

#if defined(ENTRY_count_awaited)
// Where a row's seen tokens end in one that the last step sampled, this counts it. That entry is then either the
// token's own, or stays negative and is passed over.
KERNEL count_awaited(SAMPLING_PARAMETERS) {
  REDUCTION_SCRATCH(scratch);
  const struct Draw draw = draw_of(step, places);
  global struct Seen* seen = (global struct Seen*)(step + places.seen) + draw.first_seen;
  const int count = draw.end_seen - draw.first_seen;
  const int last = count > 0 ? seen[count - 1].token : 0;
  const int token = last < 0 ? max(sampled[-1 - last], 0) : 0;
  uint entry = 0;  // of the token, from 1
  SHARED_LOOP (i, last < 0 ? count : 0) {
    if (seen[i].token == token) entry = i + 1;
  }
  entry = group_max(entry, scratch);
  barrier(CLK_GLOBAL_MEM_FENCE);
  if (last >= 0 || get_local_id(0) > 0) return;
  global struct Seen* own = seen + (entry > 0 ? entry : count) - 1;
  own->token = token;
  own->generated = max(own->generated, 0) + 1;
}
#endif

#if defined(ENTRY_accept_drafts)
// A DraftCheck.
struct Check {
  uint noise_low;
  uint noise_high;
  int output;
  int sampled;
  int draft;
  int padding;
};

// As settle() in ops/step.h, before a step's other kernels. The item of an output's first check takes all of them.
KERNEL accept_drafts(global int* step, struct StepPlaces places, int first_word, int count, global const int* sampled) {
  global const struct Check* checks = (global const struct Check*)(step + first_word);
  int i = get_global_id(0);
  if (i >= count || (i > 0 && checks[i - 1].output == checks[i].output)) return;
  const int output = checks[i].output;
  global struct Draw* draw = (global struct Draw*)(step + places.draws) + output;
  for (; i < count && checks[i].output == output && sampled[checks[i].sampled] == checks[i].draft; ++i) {
    ++step[output];
    draw->noise_low = checks[i].noise_low;
    draw->noise_high = checks[i].noise_high;
  }
}
#endif
