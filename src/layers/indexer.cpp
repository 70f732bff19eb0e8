// The indexer of DeepSeek sparse attention, as in DeepSeek-V3.2 and GLM-5. From small queries and keys of its own, it
// chooses the tokens that MLA then attends to. It is not shared out: every rank makes the same choice.

#include "ops/indexer/indexer.h"

#include <algorithm>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/gated_pool/gated_pool.h"
#include "ops/layer_norm/layer_norm.h"
#include "ops/rotary/rotary.h"

namespace nybble {

int read_pool_size(const Setting& setting, int fallback) {
  const int group = read_size(setting, fallback, 1024);
  if (kPageTokens % group != 0 && group % kPageTokens != 0) setting.reject("must divide 32, or be a multiple of it");
  return group;
}

// Configs say it in three ways.
bool shares_choice(const Decoder& decoder, int layer) {
  const Setting& config = decoder.config();
  const Setting listed = config["indexer_types"] | config["index_topk_pattern"];
  if (!listed) {
    const int64_t after = int64_t{layer} + 1 - config["index_skip_topk_offset"].value_or(2);
    return after > 0 && after % std::max(config["index_topk_freq"].value_or(1), 1) != 0;
  }
  if (!listed.is_string()) return is_one_of(decoder.of_layer(listed, layer), {"shared"}, {"full"});
  const std::string letters = listed.keyword();
  if (std::ssize(letters) < decoder.layers() || letters.find_first_not_of("fs") != std::string::npos)
    listed.reject("must have F or S for each layer");
  return letters[layer] == 's';
}

// Where the whole context is within index_topk, every token is chosen, and the tuned kernels of plain MLA can run.
bool Decoder::is_sparse() const {
  return read_size(config()["index_topk"]) < max_model_len_.value_or(rope_.max_context);
}

// The constant factors of its scores are left out, since they do not change the choice.
IndexerOp Decoder::read_indexer(const std::string& name, int group) {
  IndexerOp indexer(read_size(config()["index_head_dim"], 0, IndexerOp::kMaxDim), program_.kv_kind(0));
  indexer.group = group;
  if (indexer.dim % 8 != 0) config()["index_head_dim"].reject("must be a multiple of 8");
  if (max_model_len_.value_or(rope_.max_context) > IndexerOp::kMaxContext)
    fail("{}: the context may have at most {} tokens; see --max-model-len", name, IndexerOp::kMaxContext);
  return indexer;
}

View Decoder::choose_tokens(const std::string& name, Indexer kind, const View& input, const View& query_latent) {
  const bool pools = kind == Indexer::kPooled;
  const IndexerOp indexer = read_indexer(name, pools ? read_pool_size(config()["index_kpool"], 16) : 1);
  const int dim = indexer.dim;
  const int heads = read_size(config()["index_n_heads"], 0, 1024);
  const int chosen = read_size(config()["index_topk"], 0, IndexerOp::kMaxChosen * indexer.group);
  if (chosen % indexer.group != 0) config()["index_topk"].reject("must be a multiple of index_kpool");
  if (dim < 2 * std::ssize(rope_.rope.frequencies)) config()["index_head_dim"].reject("is less than qk_rope_head_dim");

  std::vector<Part> parts = {read_part({name + ".wk", dim, input.size()}, false)};
  const Module pool_gate{name + ".index_kpool_compress_gate", dim, input.size()};
  if (pools) parts.push_back(with_bias(pool_gate, checkpoint_.bare_floats(pool_gate), false));
  // Like a router, it is left in floats by --quantization and by producers.
  const Module weights{name + ".weights_proj", heads, input.size()};
  parts.push_back(with_bias(weights, checkpoint_.router(weights), false));
  const int first_weight = pools ? 2 * dim : dim;
  const View projected = program_.add_value("index key and weights", ValueType::kFloat32, first_weight + heads);
  const View raw_key = projected.slice({0, dim});
  const View key = program_.add_value("index key", ValueType::kActivation, dim);
  const View queries = program_.add_value("index queries", ValueType::kActivation, heads * dim);
  program_.add(GemmOp(std::move(parts)), {input}, projected, name);
  program_.add(GemmOp({read_part({name + ".wq_b", heads * dim, query_latent.size()}, false)}), {query_latent}, queries,
               name);
  program_.add(LayerNormOp(checkpoint_.vector(name + ".k_norm.weight", dim, 1),
                           checkpoint_.vector(name + ".k_norm.bias", dim, 0), 1e-6F),
               {raw_key}, pools ? raw_key : key, name);
  if (pools) {
    std::vector<float> biases = checkpoint_.array(name + ".index_kpool_compress_ape", {indexer.group, dim}, 0);
    program_.add(GatedPoolOp(indexer.group, std::move(biases), false, program_.kv_kind(indexer.group)),
                 {projected.slice({0, first_weight})}, key, name);
  } else {
    for (const View& turned : {queries, key})
      program_.add(RotaryOp(rope_.rope, dim, kind == Indexer::kInterleaved), {}, turned, name);
  }
  return program_.add(indexer, {queries, projected.slice({first_weight, projected.size()}), key},
                      program_.add_value("chosen tokens", ValueType::kFloat32, chosen + indexer.group - 1), name);
}

}  // namespace nybble
