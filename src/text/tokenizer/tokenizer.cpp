#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "text/tokenizer/tiktoken_model.h"
#include "text/tokenizer/tokenizer_json.h"
#include "text/tokenizer/tokenizer_settings.h"

namespace nybble {
namespace {

// Places within a piece are 32 bits wide, and a normal form can be 11 times as long as its text.
constexpr size_t kMaxTextBytes = 128 << 20;

// The stretches of a text that are not the template's, ascending.
struct Quotations {
  std::vector<ByteRange> ranges;
  std::vector<Author> authors;

  // The index of the first that ends after this offset.
  size_t first_after(size_t offset) const {
    return std::ranges::upper_bound(ranges, offset, {}, &ByteRange::end) - ranges.begin();
  }

  // The parts that lie in `window`, counted from its start.
  Quotations clip(ByteRange window) const {
    Quotations clipped;
    for (size_t i = first_after(window.begin); i < ranges.size() && ranges[i].begin < window.end; ++i) {
      clipped.ranges.push_back(
          {std::max(ranges[i].begin, window.begin) - window.begin, std::min(ranges[i].end, window.end) - window.begin});
      clipped.authors.push_back(authors[i]);
    }
    return clipped;
  }
};

// As the normalizer of a SentencePiece model leaves the text.
std::string with_normalizers_marks(const TokenizerDefinition& definition, std::string_view text,
                                   std::span<ByteRange> marked) {
  if (!definition.marks_spaces || definition.marks_spaces_late) return std::string(text);
  std::string result = mark_spaces(text, marked);
  if (definition.space_prefix != SpacePrefix::kNormalizer) return result;
  for (ByteRange& range : marked) range = {range.begin + kSpaceMark.size(), range.end + kSpaceMark.size()};
  return result.insert(0, kSpaceMark);
}

// A tokenizer.json beside Kimi's own file is someone's conversion, and those split text differently.
TokenizerDefinition read_definition(const TokenizerSettings& settings) {
  const std::filesystem::path ranks = settings.folder / "tiktoken.model";
  std::error_code ignored;
  const bool is_tiktoken = std::filesystem::exists(ranks, ignored);
  settings.require_supported(is_tiktoken);
  if (settings.is_tekken) return read_tekken(settings.folder / "tekken.json");
  if (!is_tiktoken) return read_tokenizer_json(settings.folder / "tokenizer.json", settings);
  return read_tiktoken_model(ranks, Setting::load(settings.folder / "tokenizer_config.json"));
}

}  // namespace

struct Tokenizer::Tables {
  explicit Tables(TokenizerDefinition source) : definition(std::move(source)) {
    const Vocabulary& vocabulary = definition.model.vocabulary;
    special.resize(vocabulary.size());
    mergeable.resize(vocabulary.size());
    for (AddedToken token : definition.added_tokens) {
      special[token.id] = token.special;
      const std::string bytes = definition.marks_spaces ? unmark_spaces(token.content) : token.content;
      mergeable[token.id] = vocabulary.find(bytes) == token.id && definition.model.unknown != token.id;
      added_ids[token.content] = token.id;
      added_contents[token.id] = token.content;
      if (token.normalized && definition.normal_form) token.content = normalize(token.content, *definition.normal_form);
      if (token.normalized) token.content = with_normalizers_marks(definition, token.content, {});
      AddedTokenMatcher& matcher = token.normalized ? normalized_tokens : raw_tokens;
      matcher.add(std::move(token));
    }
  }

  TokenizerDefinition definition;
  AddedTokenMatcher raw_tokens;
  AddedTokenMatcher normalized_tokens;
  std::map<std::string, int32_t, std::less<>> added_ids;
  std::unordered_map<int32_t, std::string> added_contents;
  std::vector<bool> special;
  std::vector<bool> mergeable;  // an added token that the model's own vocabulary has too
};

// The way of one text: added tokens, normalization, normalized added tokens, pieces, merges.
class Tokenizer::Encoder {
 public:
  Encoder(const Tables& tables, StaysText stays_text)
      : tables_(tables), bpe_(tables.definition.model), stays_text_(stays_text) {}

  std::vector<int32_t> encode(std::string_view text, const Quotations& quoted, bool add_special_tokens) && {
    if (text.size() > kMaxTextBytes) fail("the text has {} bytes; the tokenizer takes {}", text.size(), kMaxTextBytes);
    require_utf8(text, "the text");
    const TokenizerDefinition& definition = tables_.definition;
    if (add_special_tokens) ids_ = definition.prefix;
    split(tables_.raw_tokens, text, quoted,
          [&](ByteRange part) { encode_between_raw_tokens(part.of(text), quoted.clip(part), part.begin == 0); });
    if (add_special_tokens) ids_.insert(ids_.end(), definition.suffix.begin(), definition.suffix.end());
    return std::move(ids_);
  }

 private:
  void split(const AddedTokenMatcher& matcher, std::string_view text, const Quotations& quoted,
             FunctionRef<void(ByteRange)> visit_text) {
    matcher.split(
        text, [&](const AddedToken& token, ByteRange match) { return find_guard(token.id, match, quoted); }, visit_text,
        [&](int32_t id) { ids_.push_back(id); });
  }

  std::optional<ByteRange> find_guard(int32_t id, ByteRange match, const Quotations& quoted) {
    const std::vector<ByteRange>& ranges = quoted.ranges;
    for (size_t i = quoted.first_after(match.begin); i < ranges.size() && ranges[i].begin < match.end; ++i) {
      if (is_guarded(id, quoted.authors[i])) return ranges[i];
    }
    return std::nullopt;
  }

  bool is_guarded(int32_t id, Author author) {
    if (tables_.special[id]) return true;
    const auto [answer, is_new] = answers_.try_emplace({id, author});
    if (is_new) answer->second = stays_text_(tables_.added_contents.at(id), author);
    return answer->second;
  }

  void encode_between_raw_tokens(std::string_view text, Quotations quoted, bool is_first) {
    std::string normalized;
    if (const auto& form = tables_.definition.normal_form) {
      normalized = normalize(text, *form, quoted.ranges);
      text = normalized;
    } else if (tables_.definition.marks_spaces) {
      normalized = with_normalizers_marks(tables_.definition, text, quoted.ranges);
      text = normalized;
    }
    split(tables_.normalized_tokens, text, quoted, [&](ByteRange part) {
      const SpacePrefix prefix = tables_.definition.space_prefix;
      std::string_view stretch = part.of(text);
      std::string prefixed;
      if ((prefix == SpacePrefix::kAlways || (prefix == SpacePrefix::kFirst && is_first && part.begin == 0)) &&
          !stretch.starts_with(' ') && !stretch.starts_with(kSpaceMark)) {
        stretch = prefixed.append(" ").append(stretch);
      }
      tables_.definition.pre_tokenizer.for_each_piece(stretch, [&](std::string_view piece) {
        const size_t first = ids_.size();
        bpe_.encode(piece, ids_);
        if (!quoted.ranges.empty()) spell_out_markup(first);
      });
    });
  }

  // The template's markup has been cut out by now, so merges that reach such a token began in someone else's text.
  void spell_out_markup(size_t first) {
    const auto is_markup = [&](int32_t id) { return tables_.mergeable[id] && is_guarded(id, Author::kUser); };
    if (std::none_of(ids_.begin() + first, ids_.end(), is_markup)) return;
    const std::vector<int32_t> merged(ids_.begin() + first, ids_.end());
    ids_.resize(first);
    for (const int32_t id : merged) {
      if (!is_markup(id)) {
        ids_.push_back(id);
        continue;
      }
      const BpeModel& model = tables_.definition.model;
      for (std::string_view rest = model.vocabulary.bytes(id); !rest.empty();) {
        const size_t size = model.byte_fallback ? classify_utf8(rest).size : 1;
        bpe_.encode(rest.substr(0, size), ids_);
        rest.remove_prefix(size);
      }
    }
  }

  const Tables& tables_;
  BpeEncoder bpe_;
  StaysText stays_text_;
  std::map<std::pair<int32_t, Author>, bool> answers_;  // of stays_text_, which may be slow
  std::vector<int32_t> ids_;
};

Tokenizer Tokenizer::load(const std::filesystem::path& model_folder) {
  const TokenizerSettings settings = TokenizerSettings::load(model_folder);
  Tokenizer tokenizer;
  tokenizer.tables_ = std::make_shared<const Tables>(read_definition(settings));
  if (const AddedToken* token = settings.named("eos_token")) {
    tokenizer.eos_ = tokenizer.find(token->content);
    // An id that no file states may be past the model's logits.
    if (tokenizer.eos_ >= tokenizer.tables_->definition.first_unstated_id) tokenizer.eos_.reset();
    if (!tokenizer.eos_) {
      warning("the eos_token '{}' of {} is not in the vocabulary", token->content, model_folder.string());
    }
  }
  return tokenizer;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  const auto never = [](std::string_view /*token*/, Author /*author*/) { return false; };
  return Encoder(*tables_, never).encode(text, {}, add_special_tokens);
}

std::vector<int32_t> Tokenizer::encode(const Prompt& prompt, bool add_special_tokens, StaysText stays_text) const {
  std::string text;
  Quotations quoted;
  for (const PromptSpan& span : prompt) {
    if (span.author != Author::kTemplate && !span.text.empty()) {
      quoted.ranges.push_back({text.size(), text.size() + span.text.size()});
      quoted.authors.push_back(span.author);
    }
    text += span.text;
  }
  return Encoder(*tables_, stays_text).encode(text, quoted, add_special_tokens);
}

std::vector<int32_t> Tokenizer::encode(const Prompt& prompt) const {
  return encode(prompt, false, [](std::string_view /*token*/, Author /*author*/) { return false; });
}

std::string_view Tokenizer::token_bytes(int32_t id) const { return tables_->definition.model.vocabulary.bytes(id); }

bool Tokenizer::is_special(int32_t id) const { return id >= 0 && id < size() && tables_->special[id]; }

std::optional<int32_t> Tokenizer::find(std::string_view token) const {
  const auto added = tables_->added_ids.find(token);
  if (added != tables_->added_ids.end()) return added->second;
  return tables_->definition.model.vocabulary.find(token);
}

bool Tokenizer::strips_first_space() const { return tables_->definition.strips_first_space; }

int Tokenizer::size() const { return tables_->definition.model.vocabulary.size(); }

}  // namespace nybble
