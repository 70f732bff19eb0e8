// Qwen3.8-Flash-Next's sparse attention. An indexer scores each finished group of tokens by the mean of its index keys,
// and GQA attends to the best groups and to the unfinished one. Every rank makes the same choice.

#include "ops/sparse_gqa/sparse_gqa.h"

#include "base/error.h"
#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/clear/clear.h"
#include "ops/gated_pool/gated_pool.h"
#include "ops/indexer/indexer.h"
#include "ops/layer_norm/layer_norm.h"
#include "ops/rotary/rotary.h"

namespace nybble {

std::optional<View> Decoder::choose_by_group_means(int layer, const View& input) {
  const std::string name = name_in(layer, "self_attn.indexer");
  const int group = read_pool_size(config()["indexer_compress_ratio"], 0);
  const int chosen = read_size(config()["indexer_budget"], 0, IndexerOp::kMaxChosen * group);
  const int heads = read_size(config()["indexer_n_heads"], 0, 1024);
  const int dim = read_size(config()["indexer_head_dim"], 0, IndexerOp::kMaxDim);
  if (chosen % group != 0) config()["indexer_budget"].reject("must be a multiple of indexer_compress_ratio");
  if (dim % 8 != 0 || dim < 2 * std::ssize(rope_.rope.frequencies))
    config()["indexer_head_dim"].reject("must be a multiple of 8, and no less than the channels that RoPE turns");
  const int context = max_model_len_.value_or(rope_.max_context);
  if (context > IndexerOp::kMaxContext)
    fail("{}: the context may have at most {} tokens; see --max-model-len", name, IndexerOp::kMaxContext);
  if (context <= chosen) {
    checkpoint_.leave_unread(name, "every token of so short a context is chosen");
    return std::nullopt;
  }

  const int first_key = heads * dim;
  const View projected = program_.add_value("index queries and key", ValueType::kActivation, first_key + 2 * dim);
  const View queries = projected.slice({0, first_key});
  const View key = program_.add_value("index key", ValueType::kActivation, dim);
  const View weights = program_.add_value("index weights", ValueType::kFloat32, heads);
  program_.add(GemmOp({read_part({name + ".index_qk_proj", first_key + dim, input.size()}, false)}), {input},
               projected.slice({0, first_key + dim}), name);
  add_norm(name, read_norm(name + ".q_layernorm", dim), queries, queries);
  RotaryOp rotary(rope_.rope, dim);
  program_.add(rotary, {}, queries, name);
  // Pooling under equal gates is the mean.
  program_.add(ClearOp(), {}, projected.slice({first_key + dim, projected.size()}), name);
  program_.add(GatedPoolOp(group, std::vector<float>(size_t{1} * group * dim), false, program_.kv_kind(group)),
               {projected.slice({first_key, projected.size()})}, key, name);
  add_norm(name, read_norm(name + ".k_layernorm", dim), key, key);
  rotary.earlier = group - 1;
  program_.add(std::move(rotary), {}, key, name);
  // All heads weigh 1, and a norm of zeros is its bias.
  const std::vector<float> ones(heads, 1);
  program_.add(ClearOp(), {}, weights, name);
  program_.add(LayerNormOp(ones, ones, 1), {weights}, weights, name);
  IndexerOp indexer(dim, program_.kv_kind(0));
  indexer.group = group;
  return program_.add(std::move(indexer), {queries, weights, key},
                      program_.add_value("chosen tokens", ValueType::kFloat32, chosen + group - 1), name);
}

void Decoder::attend_to_chosen(const std::string& name, const AttentionLayer& attention, const View& chosen,
                               const View& qkv, const View& output) {
  const AttentionProblem& shape = attention.problem;
  if (shape.fp8) fail("{}: sparse attention has no FP8 cache; leave out --kv-cache-dtype", name);
  if (shape.head_dim > SparseGqaOp::kMaxHeadDim)
    fail("{}: head_dim may be at most {} in sparse attention", name, SparseGqaOp::kMaxHeadDim);
  const View queries = program_.runs_of(qkv, {0, 1});
  const View keys = program_.runs_of(qkv, {1, 2});
  if (attention.query_norm) add_norm(name, *attention.query_norm, queries, queries);
  if (attention.key_norm) add_norm(name, *attention.key_norm, keys, keys);
  program_.add(RotaryOp(attention.rope, shape.head_dim), {}, program_.runs_of(qkv, {0, 2}), name);
  program_.add(SparseGqaOp(shape.kv_heads, shape.head_dim, attention.score_scale, attention.kv_kind),
               {queries, chosen, program_.runs_of(qkv, {1, 3})}, output, name);
}

}  // namespace nybble
