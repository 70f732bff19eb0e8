#include "server/protocols/model_routes.h"

#include "base/json_value.h"
#include "server/protocols/chat_fields.h"
#include "server/protocols/request_fields.h"
#include "server/protocols/token_texts.h"

namespace nybble::server {

Json list_models(const ServedModel& model, int64_t started) {
  Json models = Json::array();
  const auto add = [&](const std::string& name, const std::string& root, const Json& parent) {
    models.push_back({{"id", name},
                      {"object", "model"},
                      {"created", started},
                      {"owned_by", "nybble"},
                      {"root", root},
                      {"parent", parent},
                      {"max_model_len", model.limits.context}});
  };
  for (const std::string& name : model.names) add(name, model.root, nullptr);
  for (const ServedAdapter& adapter : model.adapters) add(adapter.name, adapter.root, model.names.front());
  return {{"object", "list"}, {"data", models}};
}

Json tokenizer_info(const ServedModel& model) {
  model.require_tokenizer();
  Json info = {{"chat_template", model.chat_template ? Json(model.template_source) : Json()}};
  for (const char* name : {"eos_token", "bos_token", "pad_token"}) {
    const AddedToken* token = model.tokenizer_settings.named(name);
    info[name] = token == nullptr ? Json() : Json(token->content);
  }
  return info;
}

Json tokenize(const ServedModel& model, const Setting& body) {
  if (body["messages"] && body["prompt"]) body["prompt"].reject("excludes messages");
  const std::vector<int32_t> tokens = body["messages"]
                                          ? render_conversation(model, read_conversation(model, body)).tokens
                                          : model.require_tokenizer().encode(body["prompt"].as<std::string>(),
                                                                             body["add_special_tokens"].value_or(true));
  Json result = {
      {"count", tokens.size()}, {"max_model_len", model.limits.context}, {"tokens", tokens}, {"token_strs", nullptr}};
  if (body["return_token_strs"].value_or(false)) {
    const TokenTexts texts(model, {});
    Json& strings = result["token_strs"] = Json::array();
    for (const int32_t token : tokens) strings.push_back(texts.text(token));
  }
  return result;
}

Json detokenize(const ServedModel& model, const Setting& body) {
  if (!body["tokens"]) body["tokens"].reject("is missing");
  const std::vector<int32_t> tokens = read_token_ids(body["tokens"]);
  const int known = std::max(model.limits.vocabulary, model.require_tokenizer().size());
  for (const int32_t token : tokens) {
    if (token >= known) fail("token id {} is outside the model's vocabulary of {}", token, known);
  }
  return {{"prompt", model.decode(tokens)}};
}

}  // namespace nybble::server
