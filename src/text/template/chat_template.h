#pragma once

// A model's Jinja chat template: loading it, and rendering a request into spans that know their author. ServedModel
// holds it, and chat_prompt.h makes token ids with it.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/json.h"
#include "text/prompt.h"

namespace nybble {

// Of a part of a message, by which the caller says that the model will get that picture or sound.
inline constexpr const char* kAttachedKey = "attached";

// Values of a request, with the numbers from 1 that the spans of their strings get as a source.
using TrackedValues = std::unordered_map<const Json*, uint32_t>;

// Turns a conversation into a prompt, as transformers' apply_chat_template does. Whatever it cannot render the same
// is an error that names the construct and its line. One template may render on many threads at once.
class ChatTemplate {
 public:
  // The model's own template; nothing if it has none. An empty template is an error, here and below.
  static std::optional<ChatTemplate> load(const std::filesystem::path& model_folder);
  // Another template, with the model's special tokens.
  static ChatTemplate load(const std::filesystem::path& model_folder, std::string_view source);

  // `request` is an object of the template's variables: "messages", and optionally "tools", "add_generation_prompt"
  // (true if absent) and any others. All its strings come out as the user's, but for the well-known roles.
  // A message with an image, a sound, a video or a file in it is an error, unless that part has kAttachedKey.
  Prompt render(const Json& request, const TrackedValues& tracked = {}) const;

  // Whether the template for requests without tools reads this variable anywhere.
  bool reads(std::string_view variable) const;

  // The text outside its tags and its string constants, with a zero byte on both sides of each.
  std::string_view literals() const;
  bool has_literal(std::string_view text) const;
  // Whether the tokenizer's settings name this as a special token, or list it in chat_control_tokens.
  bool declares_control_token(std::string_view token) const;

  // Whether it came with the model, and is gpt-oss's published template or one that was made of that.
  bool is_gpt_oss_own() const;

  // The text of all its templates, joined.
  std::string source() const;

 private:
  struct Parts;

  explicit ChatTemplate(Parts parts);

  std::shared_ptr<const Parts> parts_;
};

}  // namespace nybble
