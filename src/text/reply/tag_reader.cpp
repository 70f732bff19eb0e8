#include "text/reply/tag_reader.h"

#include <algorithm>

#include "text/reply/spaces.h"

namespace nybble {
namespace {

std::vector<std::string_view> tags_without_token(const Tokenizer& tokenizer, std::span<const std::string_view> tags) {
  std::vector<std::string_view> spelled(tags.begin(), tags.end());
  std::erase_if(spelled, [&](std::string_view tag) { return tokenizer.find(tag).has_value(); });
  return spelled;
}

}  // namespace

TagReader::TagReader(const Tokenizer& tokenizer, std::span<const std::string_view> tags)
    : tokenizer_(tokenizer), spelled_(tags_without_token(tokenizer, tags)) {
  for (const std::string_view tag : tags) {
    if (const std::optional<int32_t> id = tokenizer.find(tag)) tag_ids_.push_back(*id);
  }
}

bool TagReader::is_tag(int32_t id) const { return std::ranges::count(tag_ids_, id) > 0; }

std::vector<Lexeme> TagReader::read(int32_t id) {
  const std::string_view bytes = tokenizer_.token_bytes(id);
  if (!is_tag(id)) return spelled_.scan(bytes);
  return {{flush()}, {std::string(bytes), true}};
}

bool prompt_ends_with(const Tokenizer& tokenizer, std::span<const int32_t> prompt, std::string_view ending) {
  constexpr size_t kTokensOfSpace = 8;
  std::string tail;
  for (const int32_t id : prompt.last(std::min(prompt.size(), ending.size() + kTokensOfSpace))) {
    tail += tokenizer.token_bytes(id);
  }
  return trim_spaces(tail).ends_with(ending);
}

}  // namespace nybble
