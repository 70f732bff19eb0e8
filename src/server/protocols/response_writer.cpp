#include "server/protocols/response_writer.h"

#include "base/json_value.h"
#include "server/protocols/api_error.h"
#include "server/protocols/token_texts.h"

namespace nybble::server {
namespace {

// One item is open at a time. Streamed or not, the items are built by the same steps.
class ResponseWriter : public ProtocolWriter {
 public:
  ResponseWriter(const ServedModel& model, const Setting& body, ResponseContext context)
      : tokenizer_(model.require_tokenizer()),
        texts_(model, {}),
        context_(std::move(context)),
        id_prefix_(body["request_id"].value_or<std::string>("").empty() ? "resp_" : ""),
        streams_(body["stream"].value_or(false)),
        shows_reasoning_(body["include_reasoning"].value_or(true)) {}

  SharedText opening(const Reply& reply) override {
    for (const char* type : {"created", "in_progress"}) emit(type, {}, {{"response", response(reply, "in_progress")}});
    return std::exchange(events_, {});
  }

  // Codex does not count comments, but it does count this.
  SharedText keep_alive(const Reply& reply) override {
    emit("in_progress", {}, {{"response", response(reply, "in_progress")}});
    return std::exchange(events_, {});
  }

  SharedText progress(const Reply& reply, const Progress& progress) override {
    const ReplyText& added = progress.text;
    unplaced_.insert(unplaced_.end(), progress.scores.begin(), progress.scores.end());
    if (shows_reasoning_ && !added.reasoning.empty()) add_text(Kind::kReasoning, added.reasoning);
    if (!added.answer.empty()) add_text(Kind::kMessage, added.answer);
    if (!added.reasoning.empty() || !added.calls.empty()) unplaced_.clear();
    for (const ToolCallDelta& call : added.calls) add_to_call(call);
    if (progress.choice.finished() && item_count_ == 0) add_text(Kind::kMessage, "");
    if (progress.choice.finished()) close(status_of(reply));
    return std::exchange(events_, {});
  }

  SharedText closing(const Reply& reply) override {
    emit(status_of(reply), {}, {{"response", whole(reply)}});
    return std::exchange(events_, {});
  }

  SharedText failure(const Reply& reply, const RequestError& error) override {
    close("incomplete");
    const Json cause = {{"code", "server_error"}, {"message", error.what()}};
    emit("failed", {}, {{"response", response(reply, "failed", {{"error", cause}})}});
    return std::exchange(events_, {});
  }

  SharedText whole(const Reply& reply) override {
    const Usage& usage = reply.usage;
    Json fields;
    fields["usage"] = {{"input_tokens", usage.prompt},
                       {"output_tokens", usage.completion},
                       {"total_tokens", usage.prompt + usage.completion},
                       {"input_tokens_details", {{"cached_tokens", usage.cached}, {"cache_write_tokens", 0}}},
                       {"output_tokens_details", {{"reasoning_tokens", usage.reasoning}}}};
    if (reply.choices.front().finish == Finish::kLength) fields["incomplete_details"]["reason"] = "max_output_tokens";
    SharedText json = response(reply, status_of(reply), fields);
    if (context_.store) {
      context_.history.extend(closed_items_);
      context_.store->add(id_prefix_ + reply.id, {json, std::move(context_.history)});
    }
    return json;
  }

 private:
  enum class Kind { kNone, kReasoning, kMessage, kCall };

  static const char* status_of(const Reply& reply) {
    return reply.choices.front().finish == Finish::kStop ? "completed" : "incomplete";
  }

  SharedText response(const Reply& reply, const char* status, const Json& changes = Json::object()) const {
    Json object = {{"id", id_prefix_ + reply.id},   {"object", "response"}, {"created_at", reply.created},
                   {"model", reply.model},          {"status", status},     {"error", nullptr},
                   {"incomplete_details", nullptr}, {"usage", nullptr}};
    object.update(changes);
    JsonMembers members = context_.echo;
    members.emplace(members.begin(), "output", closed_items_.text());
    return object_text(object, members);
  }

  void emit(std::string_view type, Json fields, const JsonMembers& members = {}) {
    if (!streams_) return;
    fields["type"] = fmt::format("response.{}", type);
    fields["sequence_number"] = sequence_number_++;
    events_.add(fmt::format("event: response.{}\n", type)).join(event_of(object_text(fields, members)));
  }

  void emit_of_item(std::string_view type, Json fields, const JsonMembers& members = {}) {
    fields["item_id"] = item_["id"];
    fields["output_index"] = item_count_ - 1;
    if (open_ != Kind::kCall) fields["content_index"] = 0;
    emit(type, std::move(fields), members);
  }

  const char* part_type() const { return open_ == Kind::kMessage ? "output_text" : "reasoning_text"; }

  JsonMembers logprobs_member(const JsonList& list) const {
    return open_ == Kind::kMessage ? JsonMembers{{"logprobs", list.text()}} : JsonMembers{};
  }

  SharedText part() const {
    Json object = {{"type", part_type()}, {"text", text_}};
    if (open_ == Kind::kMessage) object["annotations"] = Json::array();
    return object_text(object, context_.has_logprobs ? logprobs_member(logprobs_) : JsonMembers{});
  }

  void open(Kind kind, Json item) {
    close("completed");
    open_ = kind;
    item_ = std::move(item);
    item_["status"] = "in_progress";
    const JsonMembers content = kind == Kind::kCall ? JsonMembers{} : JsonMembers{{"content", "[]"}};
    emit("output_item.added", {{"output_index", item_count_++}}, {{"item", object_text(item_, content)}});
    if (kind != Kind::kCall) emit_of_item("content_part.added", {}, {{"part", part()}});
  }

  // The scores that wait may begin with those of markup. A message's own are the last that spell its first text.
  void drop_scores_before(const std::string& text) {
    auto first = unplaced_.end();
    for (size_t bytes = 0; first != unplaced_.begin() && bytes < text.size();)
      bytes += tokenizer_.token_bytes((--first)->chosen.token).size();
    unplaced_.erase(unplaced_.begin(), first);
  }

  void add_text(Kind kind, const std::string& text) {
    if (open_ != kind && kind == Kind::kMessage) {
      open(kind, {{"id", "msg_" + random_id()}, {"type", "message"}, {"role", "assistant"}});
      drop_scores_before(text);
    } else if (open_ != kind) {
      open(kind, {{"id", "rs_" + random_id()}, {"type", "reasoning"}, {"summary", Json::array()}});
    }
    text_ += text;
    JsonList logprobs;
    if (kind == Kind::kMessage) {
      for (const TokenScores& scores : std::exchange(unplaced_, {})) logprobs.add(texts_.chat_logprobs(scores));
      logprobs_.extend(logprobs);
    }
    emit_of_item(fmt::format("{}.delta", part_type()), {{"delta", text}}, logprobs_member(logprobs));
  }

  void open_call(const ToolCallDelta& call) {
    using enum ToolOrigin::Kind;
    const ToolOrigin tool = context_.tools.origin_of(call.name);
    Json item = {{"id", "fc_" + random_id()}, {"call_id", call.id}};
    if (tool.kind == kFunction) item.update({{"type", "function_call"}, {"name", tool.name}, {"arguments", ""}});
    if (tool.kind == kCustom) item.update({{"type", "custom_tool_call"}, {"name", tool.name}, {"input", ""}});
    if (tool.kind == kSearch)
      item.update({{"type", "tool_search_call"}, {"execution", "client"}, {"arguments", Json::object()}});
    if (!tool.space.empty()) item["namespace"] = tool.space;
    open(Kind::kCall, std::move(item));
    tool_kind_ = tool.kind;
  }

  // Only a function's arguments are the text that the model writes. The others are known once that has been parsed.
  void add_to_call(const ToolCallDelta& call) {
    if (!call.id.empty()) open_call(call);
    if (open_ != Kind::kCall || call.arguments.empty()) return;
    text_ += call.arguments;
    if (tool_kind_ == ToolOrigin::Kind::kFunction)
      emit_of_item("function_call_arguments.delta", {{"delta", call.arguments}});
  }

  void finish_call() {
    if (tool_kind_ == ToolOrigin::Kind::kFunction) {
      item_["arguments"] = text_;
      return emit_of_item("function_call_arguments.done", {{"name", item_["name"]}, {"arguments", text_}});
    }
    const Json arguments = parse_arguments(text_);
    if (tool_kind_ == ToolOrigin::Kind::kSearch) {
      if (arguments.is_object()) item_["arguments"] = arguments;
      return;
    }
    // A model that knows the tool may write its input bare.
    const bool is_wrapped = arguments.is_object() && arguments.contains("input") && arguments["input"].is_string();
    item_["input"] = is_wrapped ? arguments["input"] : Json(text_);
    emit_of_item("custom_tool_call_input.delta", {{"delta", item_["input"]}});
    emit_of_item("custom_tool_call_input.done", {{"input", item_["input"]}});
  }

  void close(const char* status) {
    if (open_ == Kind::kNone) return;
    JsonMembers members;
    if (open_ == Kind::kCall) {
      finish_call();
    } else {
      const SharedText whole_part = part();
      members.emplace_back("content", SharedText("[").join(whole_part).add("]"));
      emit_of_item(fmt::format("{}.done", part_type()), {{"text", text_}}, logprobs_member(logprobs_));
      emit_of_item("content_part.done", {}, {{"part", whole_part}});
    }
    item_["status"] = status;
    const SharedText item = object_text(item_, members);
    closed_items_.join(item);
    emit("output_item.done", {{"output_index", item_count_ - 1}}, {{"item", item}});
    open_ = Kind::kNone;
    text_.clear();
    logprobs_ = {};
  }

  const Tokenizer& tokenizer_;
  TokenTexts texts_;
  ResponseContext context_;
  const char* id_prefix_;
  bool streams_;
  bool shows_reasoning_;
  JsonList closed_items_;
  int item_count_ = 0;
  SharedText events_;
  int sequence_number_ = 0;
  std::vector<TokenScores> unplaced_;  // of tokens that have given no text yet

  // The open item, without its content.
  Kind open_ = Kind::kNone;
  ToolOrigin::Kind tool_kind_ = ToolOrigin::Kind::kFunction;  // if it is a call
  Json item_;
  std::string text_;
  JsonList logprobs_;
};

}  // namespace

JsonMembers echo_of_request(const ServedModel& model, const Setting& body, bool is_stored) {
  JsonMembers echo = {{"store", is_stored ? "true" : "false"}};
  const auto add = [&](const char* name, const Json& fallback) {
    echo.emplace_back(name, to_text(body[name] ? body[name].json() : fallback));
  };
  add("temperature", model.generation.defaults.temperature);
  add("top_p", model.generation.defaults.top_p);
  add("parallel_tool_calls", true);
  add("tool_choice", "auto");
  add("tools", Json::array());
  add("truncation", "disabled");
  for (const char* name :
       {"instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning", "text", "top_logprobs"})
    add(name, nullptr);
  return echo;
}

std::unique_ptr<ProtocolWriter> response_writer(const ServedModel& model, const Setting& body,
                                                ResponseContext context) {
  return std::make_unique<ResponseWriter>(model, body, std::move(context));
}

}  // namespace nybble::server
