#include "text/tokenizer/tiktoken_model.h"

#include <algorithm>
#include <charconv>
#include <string>

#include "base/error.h"
#include "base/files.h"
#include "base/json_value.h"
#include "base/strings.h"

namespace nybble {
namespace {

// The ids after the last rank.
constexpr int32_t kReservedIds = 256;

// The pattern is in no data file, only in Moonshot's Python class. That takes Han out of the letters with `&&`, which
// PCRE2 lacks, so these classes name all that they leave out. A repeated look-ahead would need stack for each letter.
Pattern kimi_pattern() {
  return Pattern(fmt::format(R"(\p{{Han}}+|{lead}?{upper}*{lower}+{ending}?|{lead}?{upper}+{lower}*{ending}?|)"
                             R"(\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                             fmt::arg("lead", R"([^\r\n\p{L}\p{N}])"),
                             fmt::arg("upper", R"([^\p{Ll}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])"),
                             fmt::arg("lower", R"([^\p{Lu}\p{Lt}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])"),
                             fmt::arg("ending", "(?i:'s|'t|'re|'ve|'m|'ll|'d)")));
}

// Nothing unless the text is the padded base64 of one byte or more.
std::optional<std::string> decode_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  if (text.empty() || text.size() % 4 != 0) return std::nullopt;
  text.remove_suffix(text.ends_with("==") ? 2 : text.ends_with('=') ? 1 : 0);
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text) {
    const size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) return std::nullopt;
    bits = bits << 6 | value;
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

std::optional<int32_t> parse_id(std::string_view text) {
  int32_t id = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), id);
  return error == std::errc() && end == text.data() + text.size() && id >= 0 ? std::optional(id) : std::nullopt;
}

// Empty at the end of the line.
std::string_view take_word(std::string_view& line) {
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  const std::string_view word = line.substr(0, line.find_first_of(" \t"));
  line.remove_prefix(word.size());
  return word;
}

struct Line {
  size_t number = 0;
  std::string_view text;
};

std::vector<Line> filled_lines(std::string_view text) {
  std::vector<Line> lines;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (line.find_first_not_of(" \t") != std::string_view::npos) lines.push_back({number, line});
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

void require_all_bytes(const Vocabulary& vocabulary, const std::filesystem::path& path) {
  for (int byte = 0; byte < 256; ++byte) {
    if (!vocabulary.find(std::string(1, static_cast<char>(byte)))) {
      fail("{} has no token for the byte 0x{:02X}", path.string(), byte);
    }
  }
}

Vocabulary read_ranks(const std::filesystem::path& path) {
  const std::string text = read_text_file(path);
  const std::vector<Line> lines = filled_lines(text);
  if (lines.size() > Vocabulary::kMaxSize - kReservedIds) fail("{} has too many tokens", path.string());
  Vocabulary vocabulary(lines.size());
  for (Line line : lines) {
    const auto reject = [&](std::string_view problem) { fail("{}, line {}: {}", path.string(), line.number, problem); };
    const std::optional<std::string> bytes = decode_base64(take_word(line.text));
    const std::optional<int32_t> rank = parse_id(take_word(line.text));
    if (!bytes || !rank || !take_word(line.text).empty()) reject("expected a token in base64, a space and a rank");
    // Special ids are counted from the number of tokens, so a gap would move them all.
    if (*rank >= std::ssize(lines)) reject(fmt::format("rank {} in a file of only {} tokens", *rank, lines.size()));
    if (!vocabulary.bytes(*rank).empty()) reject(fmt::format("rank {} is given twice", *rank));
    if (const auto other = vocabulary.find(*bytes)) reject(fmt::format("the token already has rank {}", *other));
    vocabulary.add(*rank, *bytes);
  }
  require_all_bytes(vocabulary, path);
  return vocabulary;
}

std::vector<AddedToken> read_reserved_tokens(const Setting& names, int32_t first) {
  std::vector<AddedToken> tokens;
  for (int32_t id = first; id < first + kReservedIds; ++id) {
    tokens.push_back({.id = id, .content = fmt::format("<|reserved_token_{}|>", id), .special = true});
  }
  for (const auto& [key, entry] : names.entries()) {
    const std::optional<int32_t> id = parse_id(key);
    if (!id || *id < first || *id >= first + kReservedIds) {
      entry.reject(fmt::format("is not among the {} ids after the {} tokens of tiktoken.model", kReservedIds, first));
    }
    AddedToken& token = tokens[*id - first];
    token.content = entry["content"].as<std::string>();
    if (token.content.empty()) entry["content"].reject("is empty");
    token.special = entry["special"].value_or(true);
  }
  return tokens;
}

// Files of version 3 list none, and have these.
constexpr std::string_view kOldTekkenTokens[] = {"<unk>",
                                                 "<s>",
                                                 "</s>",
                                                 "[INST]",
                                                 "[/INST]",
                                                 "[AVAILABLE_TOOLS]",
                                                 "[/AVAILABLE_TOOLS]",
                                                 "[TOOL_RESULTS]",
                                                 "[/TOOL_RESULTS]",
                                                 "[TOOL_CALLS]",
                                                 "[IMG]",
                                                 "<pad>",
                                                 "[IMG_BREAK]",
                                                 "[IMG_END]",
                                                 "[PREFIX]",
                                                 "[MIDDLE]",
                                                 "[SUFFIX]",
                                                 "[SYSTEM_PROMPT]",
                                                 "[/SYSTEM_PROMPT]",
                                                 "[TOOL_CONTENT]"};

std::vector<AddedToken> read_tekken_tokens(const Setting& listed, int32_t count) {
  std::vector<AddedToken> tokens;
  for (int32_t id = 0; id < count; ++id) {
    const bool is_old = !listed && id < std::ssize(kOldTekkenTokens);
    tokens.push_back({.id = id,
                      .content = is_old ? std::string(kOldTekkenTokens[id]) : fmt::format("<SPECIAL_{}>", id),
                      .special = true});
  }
  for (const Setting& entry : listed.items()) {
    const int rank = entry["rank"].as<int>();
    if (rank < 0 || rank >= count) entry["rank"].reject(fmt::format("is not among the {} special tokens", count));
    tokens[rank].content = entry["token_str"].as<std::string>();
    if (tokens[rank].content.empty()) entry["token_str"].reject("is empty");
  }
  return tokens;
}

}  // namespace

TokenizerDefinition read_tekken(const std::filesystem::path& path) {
  constexpr int kMaxSpecialTokens = 1 << 16;
  const Setting file = Setting::load(path);
  const Setting config = file["config"];
  const std::vector<Setting> ranks = file["vocab"].items();
  const int specials = config["default_num_special_tokens"].as<int>();
  const int size = config["default_vocab_size"].as<int>();
  if (specials < 3 || specials > kMaxSpecialTokens)
    config["default_num_special_tokens"].reject(fmt::format("must be from 3 to {}", kMaxSpecialTokens));
  if (size < specials || size > Vocabulary::kMaxSize || size - specials > std::ssize(ranks))
    config["default_vocab_size"].reject(
        fmt::format("does not fit {} special tokens and {} ranks", specials, ranks.size()));

  TokenizerDefinition definition;
  BpeModel& model = definition.model;
  model.vocabulary = Vocabulary(size);
  model.ignore_merges = true;
  model.ids_are_ranks = true;
  // The file has more ranks than the model was trained with.
  for (int32_t rank = 0; rank < size - specials; ++rank) {
    const Setting& entry = ranks[rank];
    if (entry["rank"].as<int>() != rank) entry["rank"].reject("is out of order");
    const std::optional<std::string> bytes = decode_base64(entry["token_bytes"].as<std::string>());
    if (!bytes || model.vocabulary.find(*bytes)) entry["token_bytes"].reject("must be a new token in base64");
    model.vocabulary.add(specials + rank, *bytes);
  }
  require_all_bytes(model.vocabulary, path);
  definition.added_tokens = read_tekken_tokens(file["special_tokens"], specials);
  for (const AddedToken& token : definition.added_tokens) {
    model.vocabulary.add_for_decoding(token.id, token.content);
    if (token.content == "<s>") definition.prefix = {token.id};
  }
  const auto pattern = config["pattern"].as<std::string>();
  try {
    definition.pre_tokenizer.splits.push_back({Pattern(pattern)});
  } catch (const Error& error) {
    config["pattern"].reject(fmt::format("cannot be used: {}", escape_controls(error.what())));
  }
  return definition;
}

TokenizerDefinition read_tiktoken_model(const std::filesystem::path& path, const Setting& tokenizer_config) {
  TokenizerDefinition definition;
  BpeModel& model = definition.model;
  model.vocabulary = read_ranks(path);
  model.ignore_merges = true;
  model.ids_are_ranks = true;
  definition.added_tokens = read_reserved_tokens(tokenizer_config["added_tokens_decoder"], model.vocabulary.size());
  for (const AddedToken& token : definition.added_tokens) model.vocabulary.add_for_decoding(token.id, token.content);
  definition.pre_tokenizer.splits.push_back({kimi_pattern()});
  return definition;
}

}  // namespace nybble
