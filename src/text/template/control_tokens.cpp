#include "text/template/control_tokens.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/strings.h"
#include "text/reply/calls/syntaxes.h"
#include "text/template/request.h"
#include "text/template/text_operations.h"
#include "text/tokenizer/unicode.h"

namespace nybble {
namespace {

// Parts of the names of the tags that models write around reasoning and calls. None of them opens or ends a turn.
constexpr std::array<std::string_view, 10> kReplyTagNames = {"think",    "thought",     "tool_call", "tool▁call",
                                                             "tool▁sep", "arg_key",     "arg_value", "｜DSML｜",
                                                             kPythonTag, kMiniMaxMarker};

bool holds(std::string_view text, std::string_view part) {
  return jinja::find_text(text, part) != std::string_view::npos;
}

// Vocabularies also add words and runs of white space, which a template has in its prose.
bool is_plain_words(std::string_view token) {
  for (size_t position = 0; position < token.size();) {
    const bool is_first = position == 0;
    const char32_t character = next_character(token, position);
    if (character == '_' || (!is_first && character >= 'A' && character <= 'Z')) return false;
    if (!is_white_space(character) && !is_word_character(character)) return false;
  }
  return true;
}

}  // namespace

ControlTokens::ControlTokens(const ChatTemplate& chat_template, const Prompt& prompt) : template_(chat_template) {
  std::set<std::string_view> seen;
  for (const PromptSpan& span : prompt) {
    if (span.author == Author::kTemplate && seen.insert(span.text).second) rendered_.append(span.text).push_back('\0');
  }
}

bool ControlTokens::stays_text(std::string_view token, Author author) const {
  // A client that sends a reply back, or starts one, means these as the model wrote them.
  const auto names_token = [&](std::string_view name) { return holds(token, name); };
  if (author == Author::kAssistant && std::ranges::any_of(kReplyTagNames, names_token)) return false;
  return is_markup(token);
}

bool ControlTokens::is_markup(std::string_view token) const {
  if (template_.declares_control_token(token)) return true;
  if (is_plain_words(token)) return false;
  return holds(template_.literals(), token) || holds(rendered_, token) || is_built_around_a_role(token);
}

// As in '<|' + role + '|>', for a role that this conversation may lack.
bool ControlTokens::is_built_around_a_role(std::string_view token) const {
  const std::string lower = ascii_lower(token);
  return std::ranges::any_of(jinja::kRoles, [&](std::string_view role) {
    const size_t begin = lower.find(role);
    return begin != std::string::npos && holds(template_.literals(), std::string(token.substr(0, begin)) + '\0') &&
           holds(template_.literals(), '\0' + std::string(token.substr(begin + role.size())));
  });
}

}  // namespace nybble
