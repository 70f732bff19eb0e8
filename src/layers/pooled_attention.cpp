// DeepSeek-V4's attention. All heads share one vector for each token, which is both its key and its value. A query sees
// a short window of those, and in most layers also entries that each pool a group of tokens: all of them, or those that
// an indexer chooses. The heads' outputs are turned back by RoPE, and go through a GEMM for each group of heads before
// the last one. Ranks share out those groups.

#include <cmath>

#include "base/error.h"
#include "base/json_value.h"
#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/gated_pool/gated_pool.h"
#include "ops/indexer/indexer.h"
#include "ops/rotary/rotary.h"
#include "ops/sparse_mla/sparse_mla.h"

namespace nybble {
namespace {

// transformers saves the two kinds apart. As published, the scaling is that of layers that pool, and has no amplitude.
Rope read_pooled_rope(const Setting& config, int head_dim, bool pools) {
  const Setting given = config["rope_scaling"] | config["rope_parameters"];
  const bool is_apart = given["main"] && given["compress"];
  const Setting own = is_apart ? given[pools ? "compress" : "main"] : (pools ? given : Setting());
  Json rope = own.is_object() ? own.json() : Json::object();
  if (!is_apart) {
    const double share =
        read_size(config["qk_rope_head_dim"], std::max(head_dim / 8, 1)) / static_cast<double>(head_dim);
    rope["partial_rotary_factor"] = config["partial_rotary_factor"].value_or(share);
    rope["rope_theta"] =
        pools ? read_positive(config["compress_rope_theta"], 160000) : read_positive(config["rope_theta"], 10000);
    if (!own["attention_factor"]) rope["attention_factor"] = 1;
  }
  Json alone = {{"rope_parameters", std::move(rope)},
                {"max_position_embeddings", config["max_position_embeddings"].json()}};
  return read_rope(Setting(std::move(alone), "config.json"), {}, {head_dim}).rope;
}

RotaryOp turn_last_channels(const Rope& rope, int head_dim) {
  RotaryOp rotary(rope, head_dim, true);
  rotary.first_channel = head_dim - 2 * rotary.pairs();
  return rotary;
}

}  // namespace

std::string Decoder::indexer_of(const std::string& attention) const {
  return checkpoint_.first_stored({attention + ".indexer", attention + ".compressor.indexer"});
}

View Decoder::project_for_pools(const std::string& attention, int dim, bool indexed, const View& input) {
  std::vector<Part> parts;
  int columns = 0;
  const auto read = [&](const std::string& module, int outputs) {
    parts.push_back(with_bias({module}, checkpoint_.router({module, outputs, input.size()}), false));
    columns += outputs;
  };
  const auto read_pool = [&](const std::string& name, int width) {
    read(checkpoint_.first_stored({name + ".wkv", name + ".kv_proj"}), width);
    read(checkpoint_.first_stored({name + ".wgate", name + ".gate_proj"}), width);
  };
  read_pool(attention + ".compressor", indexed ? 2 * dim : dim);
  if (indexed) {
    const std::string name = indexer_of(attention);
    const bool is_published = name == attention + ".indexer";
    read_pool(is_published ? name + ".compressor" : name, 2 * read_indexer(name, 1).dim);
    read(name + (is_published ? ".weights_proj" : ".scorer.weights_proj"),
         read_size(config()["index_n_heads"], 0, 1024));
  }
  return program_.add(GemmOp(std::move(parts)), {input},
                      program_.add_value("values and gates", ValueType::kActivation, columns), attention);
}

// The entry of a group has the position of its first token.
View Decoder::pool_keys(const std::string& name, int group, bool overlaps, const RotaryOp& rotary,
                        const View& projected) {
  const auto either = [&](const char* published, const char* in_memory) {
    return checkpoint_.first_stored({name + published, name + in_memory});
  };
  const int dim = rotary.head_dim;
  const int width = overlaps ? 2 * dim : dim;
  const View pooled = program_.add_value("pooled", ValueType::kFloat32, dim);
  const View entry = program_.add_value("entry", ValueType::kActivation, dim);
  program_.add(GatedPoolOp(group, checkpoint_.array(either(".ape", ".position_bias"), {group, width}, 0), overlaps,
                           program_.kv_kind(overlaps ? 2 * group : group)),
               {projected.slice({0, 2 * width})}, pooled, name);
  add_norm(name, read_norm(either(".norm", ".kv_norm"), dim), pooled, entry);
  RotaryOp at_start = rotary;
  at_start.earlier = group - 1;
  return program_.add(std::move(at_start), {}, entry, name);
}

View Decoder::choose_groups(const std::string& attention, int group, const Rope& rope, const View& projected,
                            const View& query_latent) {
  const std::string name = indexer_of(attention);
  const bool is_published = name == attention + ".indexer";
  IndexerOp indexer = read_indexer(name, group);
  indexer.lists_tokens = false;
  const int heads = read_size(config()["index_n_heads"], 0, 1024);
  const RotaryOp rotary = turn_last_channels(rope, indexer.dim);
  if (rotary.first_channel < 0) config()["index_head_dim"].reject("is less than the channels that RoPE turns");

  const View queries = program_.add_value("index queries", ValueType::kActivation, heads * indexer.dim);
  const Module of_queries{name + (is_published ? ".wq_b" : ".q_b_proj"), queries.size(), query_latent.size()};
  program_.add(GemmOp({read_part(of_queries, false)}), {query_latent}, queries, name);
  program_.add(rotary, {}, queries, name);
  const View key = pool_keys(is_published ? name + ".compressor" : name, group, true, rotary, projected);
  const View weights = projected.slice({projected.size() - heads, projected.size()});
  const int chosen = read_size(config()["index_topk"], 0, IndexerOp::kMaxChosen);
  return program_.add(std::move(indexer), {queries, weights, key},
                      program_.add_value("chosen groups", ValueType::kFloat32, chosen), name);
}

View Decoder::pooled_attention(int layer, int group, bool indexed, const View& input) {
  using enum Run::Per;
  const std::string name = name_in(layer, style_.names.attention);
  const auto either = [&](const char* published, const char* in_memory) {
    return checkpoint_.first_stored({name + published, name + in_memory});
  };
  const int heads = heads_.heads;
  const int dim = read_size(config()["head_dim"], 0, SparseMlaOp::kMaxHeadDim);
  const int rank = read_size(config()["q_lora_rank"]);
  const int groups = read_size(config()["o_groups"], 0, std::min(heads, kMaxExperts - 1));
  const int output_rank = read_size(config()["o_lora_rank"], 0, 1 << 16);
  if (heads % groups != 0) config()["o_groups"].reject("must divide num_attention_heads");
  for (const char* key : {"head_dim", "q_lora_rank", "o_lora_rank"}) {
    if (config()[key].as<int>() % 8 != 0) config()[key].reject("must be a multiple of 8");
  }
  if (checkpoint_.kv_scales(name, true)) fail("{}: sparse MLA has no FP8 cache; leave out --kv-cache-dtype", name);
  RotaryOp rotary = turn_last_channels(read_pooled_rope(config(), dim, group > 0), dim);

  const int axis = program_.add_axis({ShardAxis::Kind::kHeads, groups, 1});
  const auto by_groups = [&](const char* value, int columns) {
    const View view = program_.add_sharded(value, axis, {{kUnit, columns}, {kOnce, columns}});
    program_.value_of(view).is_dense = true;
    return view;
  };
  const View compressed = program_.add_value("compressed", ValueType::kFloat32, rank + dim);
  const View query_latent = program_.add_value("queries' latent", ValueType::kActivation, rank);
  const View key = program_.add_value("key", ValueType::kActivation, dim);
  const View queries = program_.add_sharded("queries", axis, {{kUnit, heads / groups * dim}});
  const View attended = by_groups("heads", heads / groups * dim);
  const View narrowed = by_groups("groups of heads", output_rank);
  const View outputs = program_.runs_of(attended, {0, 1});
  program_.add(GemmOp({read_part({either(".wq_a", ".q_a_proj"), rank, input.size()}, false),
                       read_part({either(".wkv", ".kv_proj"), dim, input.size()}, false)}),
               {input}, compressed, name);
  // GEMMs of one input stand together, since a GPU runs two at once, and each norm stands before its RoPE.
  const View for_pools = group > 0 ? project_for_pools(name, dim, indexed, input) : View{};
  add_norm(name, read_norm(either(".q_norm", ".q_a_norm"), rank), compressed.slice({0, rank}), query_latent);
  program_.add(GemmOp({read_part({either(".wq_b", ".q_b_proj"), heads * dim, rank}, false)}), {query_latent}, queries,
               name);
  std::vector<View> inputs = {queries};
  if (indexed)
    inputs.push_back(
        choose_groups(name, group, rotary.rope, for_pools.slice({4 * dim, for_pools.size()}), query_latent));
  add_norm(name, read_norm(either(".kv_norm", ".norm"), dim), compressed.slice({rank, rank + dim}), key);
  program_.add(rotary, {}, key, name);
  add_norm(name, {std::vector<float>(dim, 1), epsilon_}, queries, queries);
  program_.add(rotary, {}, queries, name);

  const float score_scale = 1 / std::sqrt(static_cast<float>(dim));
  SparseMlaOp recent(dim, score_scale, program_.kv_kind(window()));
  recent.is_listed = false;
  recent.window = window();
  recent.sinks = checkpoint_.vector(either(".attn_sink", ".sinks"), heads, 0);
  recent.is_unfinished = group > 0;
  if (group == 0) {
    program_.add(std::move(recent), {queries, key}, outputs, name);
  } else {
    const View entry = pool_keys(name + ".compressor", group, indexed, rotary, for_pools);
    const View so_far =
        program_.add_sharded("heads so far", axis, {{kUnit, heads / groups * (dim + 1)}}, ValueType::kFloat32);
    inputs.insert(inputs.end(), {program_.add(std::move(recent), {queries, key}, so_far, name), entry});
    SparseMlaOp pooled(dim, score_scale, program_.kv_kind(0));
    pooled.group = group;
    pooled.is_listed = indexed;
    pooled.continues = true;
    program_.add(std::move(pooled), std::move(inputs), outputs, name);
  }
  for (float& frequency : rotary.rope.frequencies) frequency = -frequency;
  program_.add(std::move(rotary), {}, outputs, name);

  const Part all = read_part({either(".wo_a", ".o_a_proj"), groups * output_rank, heads / groups * dim}, false);
  BatchedGemmOp narrow;
  for (int i = 0; i < groups; ++i) narrow.heads.push_back(all.with_rows({i * output_rank, (i + 1) * output_rank}));
  program_.add(std::move(narrow), {attended}, narrowed, name);
  return project(read_output({either(".wo_b", ".o_b_proj"), stack_->hidden_size, groups * output_rank}, false),
                 program_.runs_of(narrowed, {0, 1}));
}

}  // namespace nybble
