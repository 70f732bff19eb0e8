// A page holds [key heads, then value heads][octet][token][8] of the element KV, and then any index keys, as one more
// head of the element INDEX. So neighbouring tokens are read together. A slot is a page's number times PAGE_TOKENS,
// plus a token's place in it.
//
// A token's queries wait as padded heads of fp32, with any index queries after them.

#define ATTENTION_PARAMETERS \
  struct AttentionArgs args, global const int *step, global uchar *cache, global float *queries

INLINE int slot_of(struct AttentionArgs args, global const int* step, struct RowPlace place, int position) {
  const int table = args.step.pages + place.first_page + args.kv_kind * place.pages_a_kind;
  return step[table + (uint)position / PAGE_TOKENS] * PAGE_TOKENS + (uint)position % PAGE_TOKENS;
}

// `octet` counts over all heads.
INLINE global uchar* cached(struct AttentionArgs args, global uchar* cache, int element, uint slot, int octet) {
  return cache + (size_t)(slot / PAGE_TOKENS) * args.page_bytes +
         (octet * PAGE_TOKENS + slot % PAGE_TOKENS) * bit_width(element);
}

INLINE float8 widen_cached_bytes(uint2 bytes) {
  const float8 values = widen_bytes(bytes, true) * 0x1p8f;
  return select(values, (float8)(NAN), fabs(values) > 448);
}

INLINE float8 load_cached(global const uchar* at, int element) {
  if (element == ELEMENT_FP32) return load_octet((global const float*)at);
  if (element == ELEMENT_BF16) return widen_bf16(*(global const uint4*)at);
  return widen_cached_bytes(*(global const uint2*)at);
}

INLINE void store_cached(global uchar* at, int element, int channel, float value, float scale) {
  if (element == ELEMENT_FP32) ((global float*)at)[channel] = value;
  if (element == ELEMENT_BF16) ((global ushort*)at)[channel] = encode_bf16(value);
  if (element == ELEMENT_E4M3) at[channel] = encode_e4m3(divide(value, scale));
}

INLINE global float* query_of(struct AttentionArgs args, global float* queries, int row, int head) {
  return queries + (size_t)row * args.query_floats + head * args.octets * kOctet;
}

INLINE global float* index_query_of(struct AttentionArgs args, global float* queries, int row, int kv_head) {
  return query_of(args, queries, row, args.heads) + kv_head * args.index_octets * kOctet;
}
