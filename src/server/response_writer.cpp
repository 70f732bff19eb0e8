#include "server/response_writer.h"

#include "base/json_value.h"

namespace nybble::server {
namespace {

// One item is open at a time. Streamed or not, the items are built by the same steps.
class ResponseWriter : public ProtocolWriter {
 public:
  ResponseWriter(const Setting& body, const SamplingParams& sampling)
      : streams_(body["stream"].value_or(false)),
        echoed_({{"temperature", body["temperature"] ? body["temperature"].json() : Json(sampling.temperature)},
                 {"top_p", body["top_p"] ? body["top_p"].json() : Json(sampling.top_p)},
                 {"parallel_tool_calls", body["parallel_tool_calls"].value_or(true)},
                 {"tool_choice", body["tool_choice"] ? body["tool_choice"].json() : Json("auto")},
                 {"tools", body["tools"] ? body["tools"].json() : Json::array()},
                 {"store", false}}) {
    for (const char* name : {"instructions", "max_output_tokens", "metadata", "reasoning", "text"})
      echoed_[name] = body[name].json();
  }

  std::string opening(const Reply& reply) override {
    for (const char* type : {"created", "in_progress"}) emit(type, {{"response", response(reply, "in_progress")}});
    return std::exchange(events_, {});
  }

  std::string progress(const Reply& reply, int choice, const ReplyText& added) override {
    if (!added.reasoning.empty()) add_text(Kind::kReasoning, added.reasoning);
    if (!added.answer.empty()) add_text(Kind::kMessage, added.answer);
    for (const ToolCallDelta& call : added.calls) {
      if (!call.id.empty()) {
        open(Kind::kCall, {{"id", "fc_" + random_id()},
                           {"type", "function_call"},
                           {"call_id", call.id},
                           {"name", call.name},
                           {"arguments", ""}});
      }
      if (open_ != Kind::kCall || call.arguments.empty()) continue;
      text_ += call.arguments;
      emit_of_item("function_call_arguments.delta", {{"delta", call.arguments}});
    }
    const Choice& own = reply.choices[choice];
    if (own.finished() && items_.empty()) add_text(Kind::kMessage, "");
    if (own.finished()) close(status_of(reply));
    return std::exchange(events_, {});
  }

  // The SDK's stream waits for this event, however the response ended.
  std::string closing(const Reply& reply) override {
    emit("completed", {{"response", whole(reply)}});
    return std::exchange(events_, {});
  }

  std::string failure(const Reply& reply, const ApiError& error) override {
    Json failed = response(reply, "failed");
    failed["error"] = {{"code", "server_error"}, {"message", error.what()}};
    emit("failed", {{"response", std::move(failed)}});
    return std::exchange(events_, {});
  }

  Json whole(const Reply& reply) override {
    Json object = response(reply, status_of(reply));
    if (object["status"] == "incomplete") object["incomplete_details"] = {{"reason", "max_output_tokens"}};
    const Usage& usage = reply.usage;
    object["usage"] = {{"input_tokens", usage.prompt},
                       {"output_tokens", usage.completion},
                       {"total_tokens", usage.prompt + usage.completion},
                       {"input_tokens_details", {{"cached_tokens", usage.cached}}},
                       {"output_tokens_details", {{"reasoning_tokens", usage.reasoning}}}};
    return object;
  }

 private:
  enum class Kind { kNone, kReasoning, kMessage, kCall };

  static const char* status_of(const Reply& reply) {
    return reply.choices.front().finish == Finish::kLength ? "incomplete" : "completed";
  }

  Json response(const Reply& reply, const char* status) const {
    Json object = {{"id", "resp_" + reply.id},
                   {"object", "response"},
                   {"created_at", reply.created},
                   {"model", reply.model},
                   {"status", status},
                   {"output", items_},
                   {"error", nullptr},
                   {"incomplete_details", nullptr},
                   {"usage", nullptr}};
    object.update(echoed_);
    return object;
  }

  void emit(std::string_view type, Json fields) {
    if (!streams_) return;
    fields["type"] = fmt::format("response.{}", type);
    fields["sequence_number"] = sequence_number_++;
    events_ += fmt::format("event: response.{}\n{}", type, event_of(fields));
  }

  void emit_of_item(std::string_view type, Json fields) {
    fields["item_id"] = items_.back()["id"];
    fields["output_index"] = items_.size() - 1;
    if (open_ != Kind::kCall) fields["content_index"] = 0;
    if (type.starts_with("output_text")) fields["logprobs"] = Json::array();
    emit(type, std::move(fields));
  }

  const char* part_type() const { return open_ == Kind::kMessage ? "output_text" : "reasoning_text"; }

  Json part() const {
    Json object = {{"type", part_type()}, {"text", text_}};
    if (open_ == Kind::kMessage) object["annotations"] = Json::array();
    return object;
  }

  void open(Kind kind, Json item) {
    close("completed");
    open_ = kind;
    item["status"] = "in_progress";
    emit("output_item.added", {{"output_index", items_.size()}, {"item", item}});
    items_.push_back(std::move(item));
    if (kind != Kind::kCall) emit_of_item("content_part.added", {{"part", part()}});
  }

  void add_text(Kind kind, const std::string& text) {
    if (open_ != kind && kind == Kind::kMessage) {
      open(kind,
           {{"id", "msg_" + random_id()}, {"type", "message"}, {"role", "assistant"}, {"content", Json::array()}});
    } else if (open_ != kind) {
      open(
          kind,
          {{"id", "rs_" + random_id()}, {"type", "reasoning"}, {"summary", Json::array()}, {"content", Json::array()}});
    }
    text_ += text;
    emit_of_item(fmt::format("{}.delta", part_type()), {{"delta", text}});
  }

  void close(const char* status) {
    if (open_ == Kind::kNone) return;
    Json& item = items_.back();
    if (open_ == Kind::kCall) {
      item["arguments"] = text_;
      emit_of_item("function_call_arguments.done", {{"name", item["name"]}, {"arguments", text_}});
    } else {
      item["content"].push_back(part());
      emit_of_item(fmt::format("{}.done", part_type()), {{"text", text_}});
      emit_of_item("content_part.done", {{"part", part()}});
    }
    item["status"] = status;
    emit("output_item.done", {{"output_index", items_.size() - 1}, {"item", item}});
    open_ = Kind::kNone;
    text_.clear();
  }

  bool streams_;
  Json echoed_;
  Json items_ = Json::array();
  Kind open_ = Kind::kNone;
  std::string text_;  // of the open item
  std::string events_;
  int sequence_number_ = 0;
};

}  // namespace

std::unique_ptr<ProtocolWriter> response_writer(const Setting& body, const SamplingParams& sampling) {
  return std::make_unique<ResponseWriter>(body, sampling);
}

}  // namespace nybble::server
