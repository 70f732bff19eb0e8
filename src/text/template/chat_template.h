#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/prompt.h"

namespace nybble {

// Turns a conversation into a prompt, as transformers' apply_chat_template does. Whatever it cannot render the same
// is an error that names the construct and its line. One template may render on many threads at once.
class ChatTemplate {
 public:
  // The model's own template; nothing if it has none.
  static std::optional<ChatTemplate> load(const std::filesystem::path& model_folder);
  // Another template, with the model's special tokens.
  static ChatTemplate load(const std::filesystem::path& model_folder, std::string_view source);

  // `request` is an object of the template's variables: "messages", and optionally "tools", "add_generation_prompt"
  // (true if absent) and any others. All its strings come out as the user's, but for the well-known roles.
  // A message with an image, a sound, a video or a file in it is an error.
  Prompt render(const Json& request) const;

  // Whether the template for requests without tools reads this variable anywhere.
  bool reads(std::string_view variable) const;

  // The text of all its templates, joined.
  std::string source() const;

 private:
  struct Parts;

  explicit ChatTemplate(Parts parts);

  std::shared_ptr<const Parts> parts_;
};

}  // namespace nybble
