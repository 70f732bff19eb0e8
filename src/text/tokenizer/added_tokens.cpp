#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

size_t edge(size_t node, char byte) { return node * 256 + static_cast<uint8_t>(byte); }

bool touches_word(std::string_view text, ByteRange match) {
  return (match.begin > 0 && is_word_character(previous_character(text, match.begin))) ||
         (match.end < text.size() && is_word_character(next_character(text, match.end)));
}

size_t skip_space_backward(std::string_view text, size_t position, size_t limit) {
  for (size_t before = position; position > limit && is_white_space(previous_character(text, before));) {
    position = before;
  }
  return position;
}

size_t skip_space(std::string_view text, size_t position) {
  for (size_t after = position; position < text.size() && is_white_space(next_character(text, after));) {
    position = after;
  }
  return position;
}

}  // namespace

void AddedTokenMatcher::add(AddedToken token) {
  size_t node = 0;
  for (const char byte : token.content) {
    const auto [child, is_new] = children_.try_emplace(edge(node, byte), token_at_node_.size());
    if (is_new) token_at_node_.push_back(kNoToken);
    node = child->second;
  }
  first_bytes_.set(static_cast<uint8_t>(token.content.front()));
  token_at_node_[node] = static_cast<int32_t>(tokens_.size());
  tokens_.push_back(std::move(token));
}

const AddedToken* AddedTokenMatcher::longest_at_start(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text.front())]) return nullptr;
  const AddedToken* longest = nullptr;
  size_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find(edge(node, byte));
    if (child == children_.end()) break;
    node = child->second;
    if (token_at_node_[node] != kNoToken) longest = &tokens_[token_at_node_[node]];
  }
  return longest;
}

// A match that is refused must not swallow a marker beside the guarded text, with which it shares some characters.
const AddedToken* AddedTokenMatcher::allowed_at(std::string_view text, size_t& position, FindGuard find_guard) const {
  while (const AddedToken* token = longest_at_start(text.substr(position))) {
    const ByteRange match{position, position + token->content.size()};
    const std::optional<ByteRange> guard = find_guard(*token, match);
    if (!guard) return token;
    if (guard->begin <= position) {
      position = std::min(match.end, guard->end);
      return nullptr;
    }
    text = text.substr(0, guard->begin);
  }
  ++position;
  return nullptr;
}

void AddedTokenMatcher::split(std::string_view text, FindGuard find_guard, FunctionRef<void(ByteRange)> visit_text,
                              FunctionRef<void(int32_t)> visit_token) const {
  size_t visited = 0;
  size_t space_end = 0;  // so that tokens made of spaces do not each scan the run that they stand in
  for (size_t position = 0; position < text.size();) {
    const AddedToken* token = allowed_at(text, position, find_guard);
    if (token == nullptr) continue;
    ByteRange match{position, position + token->content.size()};
    position = match.end;
    if (token->single_word && touches_word(text, match)) continue;
    if (token->lstrip) match.begin = skip_space_backward(text, match.begin, visited);
    if (token->rstrip) match.end = space_end = skip_space(text, std::max(match.end, space_end));
    // A token of spaces that the one before it has taken.
    if (token->lstrip && match.end <= visited) continue;
    if (visited < match.begin) visit_text({visited, match.begin});
    visit_token(token->id);
    visited = match.end;
  }
  if (visited < text.size()) visit_text({visited, text.size()});
}

}  // namespace nybble
