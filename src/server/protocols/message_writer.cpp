#include "server/protocols/message_writer.h"

#include "base/json_value.h"
#include "server/protocols/api_error.h"

namespace nybble::server {
namespace {

// Clients take a tool's input for an object, and the SDK's stream fails on anything else. A model may have written
// anything, and whoever runs the tool should see what that was.
Json tool_input(const std::string& arguments) {
  if (arguments.empty()) return Json::object();
  Json input = parse_arguments(arguments);
  return input.is_object() ? input : Json{{"invalid_json", arguments}};
}

// input_tokens leaves out the cached ones, since clients add the two.
Json message_usage(const Usage& usage) {
  return {{"input_tokens", usage.prompt - usage.cached},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached},
          {"output_tokens", usage.completion}};
}

Json stop_fields(const Choice& choice) {
  const auto fields = [](Json reason, Json sequence = nullptr) {
    return Json{{"stop_reason", std::move(reason)}, {"stop_sequence", std::move(sequence)}};
  };
  if (!choice.finished()) return fields(nullptr);
  if (choice.finish != Finish::kStop) return fields("max_tokens");
  if (!choice.text.calls.empty()) return fields("tool_use");
  return choice.stop_string.empty() ? fields("end_turn") : fields("stop_sequence", choice.stop_string);
}

// One block is open at a time. Streamed or not, the blocks are built by the same steps.
class MessageWriter : public ProtocolWriter {
 public:
  explicit MessageWriter(bool streams) : streams_(streams) {}

  // No cache hit is known yet. The counts in message_delta replace these.
  SharedText opening(const Reply& reply) override {
    emit("message_start", {}, {{"message", whole(reply)}});
    return std::exchange(events_, {});
  }

  SharedText keep_alive(const Reply& /*reply*/) override {
    emit("ping", {});
    return std::exchange(events_, {});
  }

  SharedText progress(const Reply& /*reply*/, const Progress& progress) override {
    const ReplyText& added = progress.text;
    if (!added.reasoning.empty()) add_text(Kind::kThinking, added.reasoning);
    if (!added.answer.empty()) add_text(Kind::kText, added.answer);
    for (const ToolCallDelta& call : added.calls) {
      if (!call.id.empty())
        open(Kind::kToolUse, {{"type", "tool_use"}, {"id", call.id}, {"name", call.name}, {"input", Json::object()}});
      // A call's input is sent whole, once it is known to be an object.
      if (open_ == Kind::kToolUse) text_ += call.arguments;
    }
    if (progress.choice.finished()) close();
    return std::exchange(events_, {});
  }

  SharedText closing(const Reply& reply) override {
    emit("message_delta", {{"delta", stop_fields(reply.choices.front())}, {"usage", message_usage(reply.usage)}});
    emit("message_stop", {});
    return std::exchange(events_, {});
  }

  SharedText failure(const Reply& /*reply*/, const RequestError& error) override {
    emit("error", ApiError(error).json(ErrorShape::kMessages));
    return std::exchange(events_, {});
  }

  SharedText whole(const Reply& reply) override {
    Json message = {{"id", "msg_" + reply.id}, {"type", "message"}, {"role", "assistant"}, {"model", reply.model}};
    message.update(stop_fields(reply.choices.front()));
    message["usage"] = message_usage(reply.usage);
    return object_text(message, {{"content", closed_blocks_.text()}});
  }

 private:
  enum class Kind { kNone, kThinking, kText, kToolUse };

  void emit(std::string_view type, Json fields, const JsonMembers& members = {}) {
    if (!streams_) return;
    fields["type"] = type;
    events_.add(fmt::format("event: {}\n", type)).join(event_of(object_text(fields, members)));
  }

  void emit_delta(const char* type, const char* key, const std::string& text) {
    emit("content_block_delta", {{"index", index_}, {"delta", {{"type", type}, {key, text}}}});
  }

  void open(Kind kind, Json block) {
    close();
    open_ = kind;
    block_ = std::move(block);
    emit("content_block_start", {{"index", index_}, {"content_block", block_}});
  }

  void add_text(Kind kind, const std::string& text) {
    const bool thinks = kind == Kind::kThinking;
    if (open_ != kind) {
      open(kind, thinks ? Json{{"type", "thinking"}, {"thinking", ""}, {"signature", ""}}
                        : Json{{"type", "text"}, {"text", ""}});
    }
    if (!streams_) text_ += text;
    emit_delta(thinks ? "thinking_delta" : "text_delta", thinks ? "thinking" : "text", text);
  }

  void close() {
    if (open_ == Kind::kNone) return;
    if (open_ == Kind::kToolUse) {
      block_["input"] = tool_input(text_);
      emit_delta("input_json_delta", "partial_json", to_text(block_["input"]));
    } else if (open_ == Kind::kThinking) {
      // Clients drop reasoning that has no signature from their history. Nothing checks it when it comes back.
      const std::string signature = random_id();
      block_.update({{"thinking", text_}, {"signature", signature}});
      emit_delta("signature_delta", "signature", signature);
    } else {
      block_["text"] = text_;
    }
    if (!streams_) closed_blocks_.add(to_text(block_));
    emit("content_block_stop", {{"index", index_++}});
    open_ = Kind::kNone;
    text_.clear();
  }

  bool streams_;
  SharedText events_;
  JsonList closed_blocks_;

  int index_ = 0;  // of the open block, or of the next
  Kind open_ = Kind::kNone;
  Json block_;
  std::string text_;
};

}  // namespace

std::unique_ptr<ProtocolWriter> message_writer(bool streams) { return std::make_unique<MessageWriter>(streams); }

}  // namespace nybble::server
