// POST /v1/embeddings, and vLLM's /score and /v1/rerank, which has the shape of Jina's and Cohere's.

#include <algorithm>
#include <numeric>

#include "checkpoint/config.h"
#include "media/source.h"
#include "server/protocols/chat_fields.h"
#include "server/protocols/json_text.h"
#include "server/protocols/protocols.h"
#include "server/protocols/request_fields.h"
#include "serving/pooling_request.h"

namespace nybble::server {
namespace {

// Over all pairs, since each may repeat the query.
constexpr size_t kMaxPairedBytes = 64 << 20;

bool embeds(const ServedModel& model) { return require_pooling(model).task == Pooling::Task::kEmbed; }

bool read_activation(const ServedModel& model, const Setting& body) {
  return (body["use_activation"] | body["normalize"] | body["activation"]).value_or(require_pooling(model).activates);
}

PromptStyle read_prompt_style(const ServedModel& model, const Setting& body) {
  const Pooling& pooling = require_pooling(model);
  PromptStyle style{.instruction = body["instruction"].value_or(pooling.default_prompt),
                    .adds_special_tokens = body["add_special_tokens"].value_or(true)};
  if (const Setting name = body["prompt_name"]) {
    const Setting prompt = pooling.prompts[name.as<std::string>()];
    if (!prompt || body["instruction"]) name.reject(prompt ? "excludes instruction" : "is none of the model's prompts");
    style.instruction = prompt.as<std::string>();
  }
  require_template_variables(body["chat_template_kwargs"]);
  for (const auto& [key, value] : body["chat_template_kwargs"].entries()) style.variables[key] = value.json();
  return style;
}

// What the replies share. None streams.
class PoolingWriter : public ProtocolWriter {
 public:
  PoolingWriter(const ServedModel& model, const Setting& body)
      : activates_(read_activation(model, body)), returns_ids_(body["return_token_ids"].value_or(false)) {}

  SharedText progress(const Reply& /*reply*/, const Progress& /*progress*/) final { return {}; }
  SharedText closing(const Reply& /*reply*/) final { return {}; }

 protected:
  bool activates() const { return activates_; }

  Json entry_of(const char* object, size_t index, const Choice& choice) const {
    Json entry = {{"index", index}, {"object", object}};
    if (returns_ids_) entry["prompt_token_ids"] = choice.prompt->tokens;
    return entry;
  }

  static SharedText envelope(const Reply& reply, const char* id_prefix, const char* key, const JsonList& list) {
    const Json usage = {{"prompt_tokens", reply.usage.prompt},
                        {"total_tokens", reply.usage.prompt},
                        {"prompt_tokens_details", {{"cached_tokens", reply.usage.cached}}}};
    return object_text({{"id", id_prefix + reply.id},
                        {"object", "list"},
                        {"created", reply.created},
                        {"model", reply.model},
                        {"usage", usage}},
                       {{key, list.text()}});
  }

 private:
  bool activates_;
  bool returns_ids_;
};

class EmbeddingWriter : public PoolingWriter {
 public:
  EmbeddingWriter(const ServedModel& model, const Setting& body)
      : PoolingWriter(model, body),
        in_base64_(body["encoding_format"] && is_one_of(body["encoding_format"], {"base64"}, {"float"})),
        dimensions_(model.pooling->dimensions) {
    require_keyword(body["embed_dtype"], "float32");
    if (body["endianness"]) is_one_of(body["endianness"], {"native", "little"}, {});
    const Setting asked = body["dimensions"];
    if (!asked) return;
    dimensions_ = read_size(asked, 0, model.pooled_width);
    const std::vector<int>& allowed = model.pooling->allowed_dimensions;
    if (!allowed.empty() && std::ranges::count(allowed, dimensions_) == 0)
      asked.reject(fmt::format("must be one of the model's {}", to_text(allowed)));
  }

  SharedText whole(const Reply& reply) override {
    JsonList data;
    for (size_t index = 0; index < reply.choices.size(); ++index) {
      const Choice& choice = reply.choices[index];
      data.join(object_text(entry_of("embedding", index, choice),
                            {{"embedding", spelled(embedding_of(choice.pooled, dimensions_, activates()))}}));
    }
    return envelope(reply, "embd-", "data", data);
  }

 private:
  std::string spelled(const std::vector<float>& values) const {
    if (in_base64_)
      return fmt::format("\"{}\"",
                         encode_base64({reinterpret_cast<const char*>(values.data()), sizeof(float) * values.size()}));
    std::string text;
    // Some clients take a number without a point for an integer.
    for (const float value : values)
      fmt::format_to(std::back_inserter(text), "{}{:#}", text.empty() ? '[' : ',', value);
    return text + ']';
  }

  bool in_base64_;
  int dimensions_;
};

// One query for all documents, or one for each. An embedding model gets them as prompts of their own, queries first.
struct Pairs {
  std::vector<std::string> queries;
  std::vector<std::string> documents;

  size_t query_of(size_t document) const { return queries.size() == 1 ? 0 : document; }
};

class ScoreWriter : public PoolingWriter {
 public:
  ScoreWriter(const ServedModel& model, const Setting& body, const Pairs& pairs)
      : PoolingWriter(model, body),
        queries_(embeds(model) ? pairs.queries.size() : 0),
        dimensions_(model.pooling->dimensions) {}

  SharedText whole(const Reply& reply) override {
    JsonList data;
    const std::vector<double> scores = scores_of(reply);
    for (size_t index = 0; index < scores.size(); ++index) {
      Json entry = entry_of("score", index, reply.choices[queries_ + index]);
      entry["score"] = scores[index];
      data.add(to_text(entry));
    }
    return envelope(reply, "score-", "data", data);
  }

 protected:
  std::vector<double> scores_of(const Reply& reply) const {
    std::vector<double> scores;
    for (const Choice& choice : std::span(reply.choices).subspan(queries_)) {
      scores.push_back(queries_ == 0 ? score_of(choice.pooled, activates())
                                     : cosine(reply.choices[queries_ == 1 ? 0 : scores.size()], choice));
    }
    return scores;
  }

 private:
  double cosine(const Choice& query, const Choice& document) const {
    const std::vector<float> one = embedding_of(query.pooled, dimensions_, true);
    const std::vector<float> other = embedding_of(document.pooled, dimensions_, true);
    return std::inner_product(one.begin(), one.end(), other.begin(), 0.0);
  }

  size_t queries_;  // that have prompts of their own
  int dimensions_;
};

class RerankWriter : public ScoreWriter {
 public:
  RerankWriter(const ServedModel& model, const Setting& body, const Pairs& pairs)
      : ScoreWriter(model, body, pairs), top_(body["top_n"].value_or<int64_t>(0)) {
    if (top_ < 0) body["top_n"].reject("must be 0 or more");
    if (body["return_documents"].value_or(true)) documents_ = pairs.documents;
  }

  SharedText whole(const Reply& reply) override {
    const std::vector<double> scores = scores_of(reply);
    std::vector<size_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return scores[index]; });
    if (top_ > 0 && top_ < std::ssize(order)) order.resize(top_);
    JsonList results;
    for (const size_t index : order) {
      Json result = {{"index", index}, {"relevance_score", scores[index]}};
      if (!documents_.empty()) result["document"] = {{"text", documents_[index]}};
      results.add(to_text(result));
    }
    return envelope(reply, "rerank-", "results", results);
  }

 private:
  int64_t top_;
  std::vector<std::string> documents_;
};

// Unlike a prompt to go on with, a text to pool loses its end by default.
Job pooling_job(const ServedModel& model, const Setting& body, size_t count, FunctionRef<PromptInput(int)> prompt,
                std::unique_ptr<ProtocolWriter> writer, size_t echoed_bytes = 0) {
  refuse_fields(body, {"priority", "chat_template", "stream", "max_tokens_per_doc", "max_tokens_per_query",
                       "max_chunks_per_doc", "rank_fields"});
  Truncation truncation = read_truncation(body);
  truncation.cuts_end |= !body["truncation_side"];
  return make_pooling_job(
      model,
      {static_cast<int>(count), prompt, truncation, echoed_bytes, read_request_id(body["request_id"]),
       body["cache_salt"].value_or<std::string>(""), read_adapter_name(model, body)},
      std::move(writer));
}

std::vector<Setting> read_inputs(const Setting& list) {
  if (list.json().empty()) list.reject(list ? "is empty" : "is missing");
  if (list.json().size() > kMaxChoicesOfRequest) list.reject(fmt::format("may hold {} inputs", kMaxChoicesOfRequest));
  std::vector<Setting> items = list.items();
  if (list.is_array() && items.size() != list.json().size()) list.reject("holds a null");
  return items;
}

// Cohere's and Jina's clients may send a text as an object.
std::vector<std::string> read_texts(const Setting& list) {
  std::vector<std::string> texts;
  for (const Setting& item : read_inputs(list))
    texts.push_back((item.is_object() ? item["text"] : item).as<std::string>());
  return texts;
}

template <typename Writer>
Job read_pairs(const ServedModel& model, const Setting& body, const Setting& queries, const Setting& documents) {
  const PromptStyle style = read_prompt_style(model, body);
  const Pairs pairs = {read_texts(queries), read_texts(documents)};
  if (pairs.queries.size() != 1 && pairs.queries.size() != pairs.documents.size())
    queries.reject("must be one text, or one for each document");
  const bool is_cosine = embeds(model);
  size_t repeated_bytes = 0;
  size_t document_bytes = 0;
  for (size_t i = 0; i < pairs.documents.size(); ++i) {
    repeated_bytes += is_cosine ? 0 : style.instruction.size() + pairs.queries[pairs.query_of(i)].size();
    document_bytes += pairs.documents[i].size();
  }
  if (repeated_bytes + document_bytes > kMaxPairedBytes)
    fail("the pairs of a request may have {} MiB in all", kMaxPairedBytes >> 20);

  // With two embeddings, the request's instruction is for the query alone.
  PromptStyle of_document = style;
  of_document.instruction = model.pooling->default_prompt;
  const size_t apart = is_cosine ? pairs.queries.size() : 0;
  const auto prompt = [&](size_t index) {
    if (!is_cosine) return prompt_of_pair(model, pairs.queries[pairs.query_of(index)], pairs.documents[index], style);
    return index < apart ? prompt_of_text(model, pairs.queries[index], style)
                         : prompt_of_text(model, pairs.documents[index - apart], of_document);
  };
  return pooling_job(model, body, apart + pairs.documents.size(), prompt, std::make_unique<Writer>(model, body, pairs),
                     2 * document_bytes);
}

}  // namespace

Job read_embeddings(const ServedModel& model, const Setting& body) {
  if (!embeds(model)) fail("this model is a reranker, so it has scores and no embeddings");
  auto writer = std::make_unique<EmbeddingWriter>(model, body);
  const Setting input = body["input"];
  if (body["messages"]) {
    if (input) input.reject("excludes messages");
    const auto chat = [&](int) {
      Conversation conversation = read_conversation(model, body);
      conversation.opens_reply = body["add_generation_prompt"].value_or(false);
      return render_conversation(model, std::move(conversation));
    };
    return pooling_job(model, body, 1, chat, std::move(writer));
  }
  const PromptStyle style = read_prompt_style(model, body);
  const bool is_one_list = input.is_array() && !input.json().empty() && input.json().front().is_number();
  const std::vector<Setting> inputs = is_one_list ? std::vector{input} : read_inputs(input);
  if (style.instruction.size() * inputs.size() > kMaxPairedBytes)
    body["instruction"].reject("is too long for so many inputs");
  const auto prompt = [&](int index) {
    const Setting& item = inputs[index];
    return item.is_array() ? PromptInput{.tokens = read_token_ids(item), .came_as_ids = true}
                           : prompt_of_text(model, item.as<std::string>(), style);
  };
  return pooling_job(model, body, inputs.size(), prompt, std::move(writer));
}

Job read_score(const ServedModel& model, const Setting& body) {
  return read_pairs<ScoreWriter>(model, body, body["queries"] | body["text_1"] | body["data_1"],
                                 body["documents"] | body["items"] | body["text_2"] | body["data_2"]);
}

Job read_rerank(const ServedModel& model, const Setting& body) {
  if (body["query"].is_array()) body["query"].reject("must be one text");
  return read_pairs<RerankWriter>(model, body, body["query"], body["documents"]);
}

}  // namespace nybble::server
