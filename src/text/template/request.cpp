#include "text/template/request.h"

#include <algorithm>

#include "base/error.h"
#include "base/json_value.h"
#include "text/template/characters.h"

namespace nybble::jinja {
namespace {

constexpr int kMaxRequestDepth = 128;

Value user_string(std::string_view text, uint32_t source = 0) {
  if (!is_utf8(text)) fail("a string in the chat request is not valid UTF-8");
  return Text(text, {Author::kUser, source});
}

// The strings of a value get its number if it is tracked, or else that of the value around it.
uint32_t source_of(const Json& json, const TrackedValues& tracked, uint32_t outer) {
  const auto found = tracked.find(&json);
  return found == tracked.end() ? outer : found->second;
}

Value convert(const Json& json, const TrackedValues& tracked, uint32_t outer = 0, int depth = 0) {
  if (depth > kMaxRequestDepth) fail("the chat request nests more than {} levels deep", kMaxRequestDepth);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return Value::from_integer(json.get<uint64_t>());
  if (json.is_number_integer()) return Value::from_integer(json.get<int64_t>());
  if (json.is_number_float()) return Value::from_float(json.get<double>());
  const uint32_t source = source_of(json, tracked, outer);
  if (json.is_string()) return user_string(json.get_ref<const std::string&>(), source);
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(convert(item, tracked, source, depth + 1));
    return items;
  }
  if (!json.is_object()) return Value::none();
  Dict dict;
  for (const auto& [key, value] : json.items()) {
    dict.set(user_string(key, source), convert(value, tracked, source, depth + 1));
  }
  return dict;
}

const Json* find_reasoning(const Json& message) {
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    if (message.contains(key) && !message[key].is_null()) return &message[key];
  }
  return nullptr;
}

// A template would put a placeholder in the prompt, or drop the part, and the model would answer without having seen
// it.
void require_text(const Json& content) {
  if (content.is_array()) {
    for (const Json& part : content) require_text(part);
  }
  if (!content.is_object() || content.contains(kAttachedKey)) return;
  const auto refuse_media = [](std::string_view name) {
    for (const char* medium : {"image", "audio", "video", "file", "document"}) {
      if (name.find(medium) != std::string_view::npos)
        fail("only text is supported, but a message has {} input", medium);
    }
  };
  if (content.contains("type") && content["type"].is_string()) {
    refuse_media(content["type"].get_ref<const std::string&>());
  } else {
    // Qwen's templates also know a part by its key alone.
    for (const char* key : {"image", "image_url", "audio", "audio_url", "input_audio", "video", "video_url"}) {
      if (content.contains(key) && !content[key].is_null()) refuse_media(key);
    }
  }
  if (content.contains("content")) require_text(content["content"]);
}

// As in transformers, a null is left out, and reasoning stands under both of the names that templates read.
Value convert_message(const Json& json, const TrackedValues& tracked) {
  const uint32_t source = source_of(json, tracked, 0);
  std::optional<Value> reasoning;
  if (const Json* found = find_reasoning(json)) reasoning = convert(*found, tracked, source);
  Dict message;
  if (reasoning) message.set(user_string("thinking"), *reasoning);
  for (const auto& [key, field] : json.items()) {
    if (field.is_null()) continue;
    const Value value = convert(field, tracked, source);
    if (key == "content") require_text(field);  // whose depth `convert` has bounded
    const bool is_known_role = key == "role" && value.is_string() && std::ranges::count(kRoles, value.view()) > 0;
    message.set(user_string(key, source), is_known_role ? Text(value.view()) : value);
  }
  if (reasoning) message.set(user_string("reasoning_content"), *reasoning);
  return message;
}

bool is_list_of_objects(const Json& json) { return json.is_array() && std::ranges::all_of(json, &Json::is_object); }

Value convert_messages(const Json& json, const TrackedValues& tracked) {
  Items messages;
  for (const Json& message : json) messages.push_back(convert_message(message, tracked));
  return messages;
}

}  // namespace

Dict request_variables(const Json& request, const Dict& special_tokens, const TrackedValues& tracked) {
  if (!request.contains("messages") || !is_list_of_objects(request["messages"]) || request["messages"].empty()) {
    fail("'messages' must be a list of one or more objects");
  }
  Dict variables = special_tokens;
  variables.set(Text("tools"), Value::none());
  variables.set(Text("documents"), Value::none());
  variables.set(Text("add_generation_prompt"), true);
  for (const auto& [key, value] : request.items()) {
    if (key == "tools" || key == "documents" || key == "add_generation_prompt") {
      if (value.is_null()) continue;
      if (key != "add_generation_prompt" && !is_list_of_objects(value)) fail("'{}' must be a list of objects", key);
    }
    // In transformers this is no variable, but cuts the rendered text.
    if (key == "continue_final_message" && convert(value, tracked).truth())
      fail("'continue_final_message' is not supported");
    variables.set(user_string(key), key == "messages" ? convert_messages(value, tracked) : convert(value, tracked));
  }
  return variables;
}

}  // namespace nybble::jinja
