// Norms, RoPE and the write to the cache. A work-group takes one head of one token, of any kind. Each value is read and
// written once, so memory bounds it.

KERNEL store_heads(ATTENTION_PARAMETERS, MATRIX(qkv), global const float* constants) {
  REDUCTION_SCRATCH(scratch);
  const int row = get_group_id(0);
  const int head = get_group_id(1);
  const int kv_head = head - args.heads;
  const int index_head = kv_head - args.kv_heads - args.value_heads;
  const bool is_index = index_head >= 0;
  const bool is_query = is_index ? index_head < args.kv_heads : kv_head < 0;
  const bool is_value = !is_index && kv_head >= args.kv_heads;
  struct HeadNorm norm = is_query ? args.query_norm : args.key_norm;
  if (is_index) norm = is_query ? args.index_query_norm : args.index_key_norm;
  const bool normalizes = !is_value && norm.weights_at >= 0;
  const int channels = is_index ? args.index_dim : args.head_dim;
  const int pairs = is_value ? 0 : args.rotated_pairs;
  global const float* from =
      ROW(qkv, row) + head * args.head_dim + max(index_head, 0) * (args.index_dim - args.head_dim);
  const float factor = norm_factor(from, normalizes ? channels : 0, norm.epsilon, scratch);

  const struct RowPlace place = place_of(step, args.step, row);
  const int slot = slot_of(args, step, place, place.position);
  SHARED_LOOP (channel, ceil_div(channels, kOctet) * kOctet) {
    const int own = min(channel, channels - 1);
    const int partner = own >= 2 * pairs ? own : (own < pairs ? own + pairs : own - pairs);
    float2 both = (float2)(from[own], from[partner]);
    if (normalizes)
      both = both * factor * (float2)(constants[norm.weights_at + own], constants[norm.weights_at + partner]);
    float value = both.x;
    if (partner != own) {
      const float axis = constants[pairs + min(own, partner)];
      const int position = axis == 0 ? place.rope_time : (axis == 1 ? place.rope_line : place.rope_column);
      const float angle = position * constants[min(own, partner)];
      value = fma(both.x, cos(angle), (own < partner ? -both.y : both.y) * sin(angle)) * args.rope_factor;
    }
    if (channel >= channels) value = 0;

    const int octet = channel / kOctet;
    if (is_query) {
      (is_index ? index_query_of(args, queries, row, index_head) : query_of(args, queries, row, head))[channel] = value;
    } else if (is_index) {
      store_cached(cached(args, cache + args.index_at, INDEX, slot, octet), INDEX, channel % kOctet, value, 1);
    } else {
      store_cached(cached(args, cache, KV, slot, kv_head * args.octets + octet), KV, channel % kOctet, value,
                   is_value ? args.value_scale : args.key_scale);
    }
  }
}
