#include "text/grammar/token_index.h"

#include <algorithm>
#include <array>

#include "text/tokenizer/unicode.h"

namespace nybble {
namespace {

using Token = std::pair<std::string_view, int32_t>;

std::optional<int32_t> plain_length(std::string_view bytes) {
  int32_t length = 0;
  for (; !bytes.empty(); ++length) {
    const Utf8Start start = classify_utf8(bytes);
    const bool needs_escape = static_cast<uint8_t>(bytes[0]) < ' ' || bytes[0] == '"' || bytes[0] == '\\';
    // Raw text ends at a tag.
    if (start.kind != Utf8Start::Kind::kCharacter || needs_escape || bytes[0] == '<') return std::nullopt;
    bytes.remove_prefix(start.size);
  }
  return length <= TokenIndex::kMaxPlainLength ? std::optional(length) : std::nullopt;
}

TokenIndex::Trie trie_of(std::vector<Token> tokens) {
  std::ranges::sort(tokens);
  TokenIndex::Trie trie;
  std::vector<size_t> path;
  const auto shorten_path = [&](size_t length) {
    for (; path.size() > length; path.pop_back()) trie[path.back()].end = trie.size();
  };
  std::string_view previous;
  for (const auto& [bytes, id] : tokens) {
    const size_t shared = std::ranges::mismatch(bytes, previous).in1 - bytes.begin();
    // Of two tokens with the same bytes, each needs a last node of its own.
    shorten_path(std::min(shared, bytes.size() - 1));
    for (size_t position = path.size(); position < bytes.size(); ++position) {
      path.push_back(trie.size());
      trie.push_back({-1, 0, static_cast<uint8_t>(bytes[position]), static_cast<uint8_t>(position)});
    }
    trie.back().token = id;
    previous = bytes;
  }
  shorten_path(0);
  return trie;
}

void fill_from(std::span<const uint32_t> source, std::span<uint32_t> mask) {
  std::fill(std::ranges::copy(source, mask.begin()).out, mask.end(), 0);
}

}  // namespace

TokenIndex::TokenIndex(Tokenizer tokenizer, int vocabulary)
    : tokenizer_(std::move(tokenizer)),
      vocabulary_(vocabulary),
      text_mask_((vocabulary + 31) / 32),
      known_mask_(text_mask_),
      plain_masks_(kMaxPlainLength + 1, text_mask_) {
  std::vector<Token> all;
  std::vector<Token> not_plain;
  for (int32_t id = 0; id < std::min(vocabulary, tokenizer_.size()); ++id) {
    const std::string_view bytes = tokenizer_.token_bytes(id);
    if (!bytes.empty()) allow_token(known_mask_, id);
    if (bytes.empty() || tokenizer_.is_special(id)) continue;
    allow_token(text_mask_, id);
    if (bytes.size() > kMaxTokenBytes) continue;
    // Gemma's strings end in '>', and a number or a constant with itself.
    const std::string_view word = bytes.substr(std::min(bytes.find_first_not_of("[ \t\n"), bytes.size()));
    const auto starts = [&](std::string_view constant) { return constant.starts_with(word); };
    if (bytes.find_first_of("\",]>") != bytes.npos || bytes.find_first_not_of("[-.0123456789 \t\n") == bytes.npos ||
        std::ranges::any_of(std::array{"true", "false", "null"}, starts))
      item_enders_.push_back(id);
    // Every such tag has a bracket, and none is shorter than Qwen's <function=.
    if (bytes.size() > 10 && bytes.find_first_of("<[") != bytes.npos) tag_holders_.push_back(id);
    all.emplace_back(bytes, id);
    if (const std::optional<int32_t> length = plain_length(bytes)) {
      for (int32_t most = *length; most <= kMaxPlainLength; ++most) allow_token(plain_masks_[most], id);
    } else {
      not_plain.emplace_back(bytes, id);
    }
  }
  all_tokens_ = trie_of(std::move(all));
  tokens_not_plain_ = trie_of(std::move(not_plain));
}

std::optional<int32_t> TokenIndex::find(std::string_view token) const {
  const std::optional<int32_t> id = tokenizer_.find(token);
  return id && *id < vocabulary_ ? id : std::nullopt;
}

void TokenIndex::add_special_tokens_in(std::string_view text, std::vector<int32_t>& tokens) const {
  for (const int32_t token : tokenizer_.encode(text, false)) {
    if (token < vocabulary_ && tokenizer_.is_special(token) && std::ranges::count(tokens, token) == 0)
      tokens.push_back(token);
  }
}

std::vector<int32_t> TokenIndex::tokens_extending(std::string_view bytes) const {
  size_t begin = 0;
  size_t end = all_tokens_.size();
  for (const char byte : bytes) {
    while (begin < end && all_tokens_[begin].byte != static_cast<uint8_t>(byte)) begin = all_tokens_[begin].end;
    if (begin == end) return {};
    // Of two tokens with the same bytes, the second has the longer ones below it.
    while (all_tokens_[begin].end < end && all_tokens_[all_tokens_[begin].end].byte == all_tokens_[begin].byte)
      begin = all_tokens_[begin].end;
    end = all_tokens_[begin++].end;
  }
  std::vector<int32_t> tokens;
  for (; begin < end; ++begin) {
    if (all_tokens_[begin].token >= 0) tokens.push_back(all_tokens_[begin].token);
  }
  return tokens;
}

void TokenIndex::for_each_token_starting(std::string_view bytes, FunctionRef<void(int32_t)> visit) const {
  size_t end = all_tokens_.size();
  for (size_t at = 0; at < end && all_tokens_[at].position < bytes.size();) {
    const TrieNode& node = all_tokens_[at];
    const bool fits = node.byte == static_cast<uint8_t>(bytes[node.position]);
    if (fits && node.token >= 0) visit(node.token);
    // A node with none below it may be followed by another of the same bytes.
    if (fits && node.end > at + 1) end = node.end;
    at = fits ? at + 1 : node.end;
  }
}

void TokenIndex::fill_with_any_token(std::span<uint32_t> mask) const { fill_from(known_mask_, mask); }

void TokenIndex::fill_with_text_tokens(std::span<uint32_t> mask) const { fill_from(text_mask_, mask); }

void TokenIndex::fill_with_plain_tokens(std::span<uint32_t> mask, int32_t max_length) const {
  fill_from(plain_masks_[max_length], mask);
}

}  // namespace nybble
