#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "text/tokenizer/tiktoken_model.h"
#include "text/tokenizer/tokenizer_json.h"

namespace nybble {
namespace {

// Places within a piece are 32 bits wide, and a normal form can be 11 times as long as its text.
constexpr size_t kMaxTextBytes = 128 << 20;

// The parts of the ascending `ranges` that lie in `window`, counted from its start.
std::vector<ByteRange> clip(std::span<const ByteRange> ranges, ByteRange window) {
  std::vector<ByteRange> clipped;
  auto range = std::ranges::upper_bound(ranges, window.begin, {}, &ByteRange::end);
  for (; range != ranges.end() && range->begin < window.end; ++range) {
    clipped.push_back(
        {std::max(range->begin, window.begin) - window.begin, std::min(range->end, window.end) - window.begin});
  }
  return clipped;
}

// A tokenizer.json beside Kimi's own file is someone's conversion, and those split text differently.
TokenizerDefinition read_definition(const std::filesystem::path& folder) {
  const std::filesystem::path ranks = folder / "tiktoken.model";
  std::error_code ignored;
  if (!std::filesystem::exists(ranks, ignored)) return read_tokenizer_json(folder / "tokenizer.json");
  return read_tiktoken_model(ranks, Setting::load(folder / "tokenizer_config.json"));
}

std::optional<std::string> read_eos_token(const std::filesystem::path& folder) {
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"}) {
    const Setting token = Setting::load_if_present(folder / file)["eos_token"];
    if (token) return (token.is_object() ? token["content"] : token).as<std::string>();
  }
  return std::nullopt;
}

}  // namespace

struct Tokenizer::Tables {
  explicit Tables(TokenizerDefinition source) : definition(std::move(source)) {
    special.resize(definition.model.vocabulary.size());
    for (AddedToken token : definition.added_tokens) {
      special[token.id] = token.special;
      added_ids[token.content] = token.id;
      if (token.normalized && definition.normal_form) token.content = normalize(token.content, *definition.normal_form);
      AddedTokenMatcher& matcher = token.normalized ? normalized_tokens : raw_tokens;
      matcher.add(std::move(token));
    }
  }

  TokenizerDefinition definition;
  AddedTokenMatcher raw_tokens;
  AddedTokenMatcher normalized_tokens;
  std::map<std::string, int32_t, std::less<>> added_ids;
  std::vector<bool> special;
};

// The way of one text: added tokens, normalization, normalized added tokens, pieces, merges.
class Tokenizer::Encoder {
 public:
  Encoder(const Tables& tables, std::vector<int32_t>& ids)
      : tables_(tables), bpe_(tables.definition.model), ids_(ids) {}

  void encode(std::string_view text, std::span<const ByteRange> user_ranges) {
    if (text.size() > kMaxTextBytes) fail("the text has {} bytes; the tokenizer takes {}", text.size(), kMaxTextBytes);
    require_utf8(text, "the text");
    tables_.raw_tokens.split(
        text, user_ranges, [&](ByteRange part) { encode_between_raw_tokens(part.of(text), clip(user_ranges, part)); },
        [&](int32_t id) { ids_.push_back(id); });
  }

 private:
  void encode_between_raw_tokens(std::string_view text, std::vector<ByteRange> user_ranges) {
    std::string normalized;
    if (const auto& form = tables_.definition.normal_form) {
      normalized = normalize(text, *form, user_ranges);
      text = normalized;
    }
    tables_.normalized_tokens.split(
        text, user_ranges, [&](ByteRange part) { encode_plain(part.of(text)); },
        [&](int32_t id) { ids_.push_back(id); });
  }

  void encode_plain(std::string_view text) {
    tables_.definition.pre_tokenizer.for_each_piece(text, [&](std::string_view piece) { bpe_.encode(piece, ids_); });
  }

  const Tables& tables_;
  BpeEncoder bpe_;
  std::vector<int32_t>& ids_;
};

Tokenizer Tokenizer::load(const std::filesystem::path& model_folder) {
  Tokenizer tokenizer;
  tokenizer.tables_ = std::make_shared<const Tables>(read_definition(model_folder));
  if (const std::optional<std::string> token = read_eos_token(model_folder)) {
    tokenizer.eos_ = tokenizer.find(*token);
    if (!tokenizer.eos_) warning("the eos_token '{}' of {} is not in the vocabulary", *token, model_folder.string());
  }
  return tokenizer;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  const TokenizerDefinition& definition = tables_->definition;
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = definition.prefix;
  Encoder(*tables_, ids).encode(text, {});
  if (add_special_tokens) ids.insert(ids.end(), definition.suffix.begin(), definition.suffix.end());
  return ids;
}

std::vector<int32_t> Tokenizer::encode(const Prompt& prompt) const {
  std::string text;
  std::vector<ByteRange> user_ranges;
  for (const PromptSpan& span : prompt) {
    const ByteRange range{text.size(), text.size() + span.text.size()};
    if (span.author == Author::kUser && !span.text.empty()) user_ranges.push_back(range);
    text += span.text;
  }
  std::vector<int32_t> ids;
  Encoder(*tables_, ids).encode(text, user_ranges);
  return ids;
}

std::string_view Tokenizer::token_bytes(int32_t id) const { return tables_->definition.model.vocabulary.bytes(id); }

bool Tokenizer::is_special(int32_t id) const { return id >= 0 && id < size() && tables_->special[id]; }

std::optional<int32_t> Tokenizer::find(std::string_view token) const {
  const auto added = tables_->added_ids.find(token);
  if (added != tables_->added_ids.end()) return added->second;
  return tables_->definition.model.vocabulary.find(token);
}

int Tokenizer::size() const { return tables_->definition.model.vocabulary.size(); }

}  // namespace nybble
