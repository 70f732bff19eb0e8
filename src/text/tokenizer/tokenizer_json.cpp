#include "text/tokenizer/tokenizer_json.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "text/tokenizer/tokenizer_document.h"

namespace nybble {
namespace {

// Each split is a level of recursion.
constexpr size_t kMaxSplits = 64;

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// The library's Digits goes by Unicode 17, one edition past its patterns.
constexpr std::string_view kDigitPattern = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

// The file spells a byte as a visible character: itself where Latin-1 has one, or else the next from U+0100 on.
constexpr auto kByteOfCharacter = [] {
  std::array<int16_t, 0x144> bytes{};
  bytes.fill(-1);
  size_t spare = 0x100;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : spare++] = byte;
  }
  return bytes;
}();

// False if `token` is not spelled in those characters.
bool append_bytes(std::string_view token, std::string& bytes) {
  for (size_t position = 0; position < token.size();) {
    const char32_t character = next_character(token, position);
    if (character >= kByteOfCharacter.size() || kByteOfCharacter[character] < 0) return false;
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return true;
}

std::string in_quotes(std::string_view text) { return fmt::format("'{}'", escape_controls(text)); }

[[noreturn]] void refuse(const Setting& name, std::string_view supported) {
  name.reject(fmt::format("{} is not supported (supported: {})", in_quotes(name.as<std::string>()), supported));
}

// The steps of a stage, with every Sequence opened.
std::vector<Setting> steps_of(const Setting& stage, std::string_view list_key) {
  if (!stage) return {};
  if (stage["type"].keyword() != "sequence") return {stage};
  std::vector<Setting> steps;
  for (const Setting& item : stage[list_key].items()) {
    for (Setting& step : steps_of(item, list_key)) steps.push_back(std::move(step));
  }
  return steps;
}

void require_plain_bpe(const Setting& model) {
  if (!model) model.reject("is missing");
  if (model["type"].keyword("bpe") != "bpe") refuse(model["type"], "BPE");
  if (model["dropout"].value_or(0.0) != 0) model["dropout"].reject("is not supported");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[key].keyword().empty()) model[key].reject("is not supported");
  }
  if (!model["vocab"].is_object()) model["vocab"].reject("must be an object");
  if (!model["merges"].is_array()) model["merges"].reject("must be a list");
}

// Any row of normal forms equals one of them.
std::optional<NormalForm> read_normal_form(const Setting& normalizer) {
  std::optional<NormalForm> form;
  for (const Setting& step : steps_of(normalizer, "normalizers")) {
    const std::string type = step["type"].keyword();
    const bool compatibility = type == "nfkc" || type == "nfkd";
    if (!compatibility && type != "nfc" && type != "nfd") refuse(step["type"], "NFC, NFD, NFKC, NFKD");
    form = NormalForm{.compatibility = compatibility || (form && form->compatibility), .composed = type.back() == 'c'};
  }
  return form;
}

Pattern read_pattern(const Setting& pattern) {
  if (pattern["String"]) return Pattern::literal(pattern["String"].as<std::string>());
  const auto expression = pattern["Regex"].as<std::string>();
  try {
    return Pattern(expression);
  } catch (const Error& error) {
    pattern["Regex"].reject(fmt::format("cannot be used: {}", escape_controls(error.what())));
  }
}

Split::Behavior read_behavior(const Setting& behavior) {
  const std::string name = behavior.keyword();
  if (name == "isolated") return Split::Behavior::kIsolated;
  if (name == "removed") return Split::Behavior::kRemoved;
  if (name == "mergedwithprevious") return Split::Behavior::kMergedWithPrevious;
  if (name == "mergedwithnext") return Split::Behavior::kMergedWithNext;
  if (name == "contiguous") return Split::Behavior::kContiguous;
  refuse(behavior, "Isolated, Removed, MergedWithPrevious, MergedWithNext, Contiguous");
}

bool replaces(const Setting& step, std::string_view from, std::string_view to) {
  return step["type"].keyword() == "replace" && step["pattern"]["String"].keyword() == from &&
         step["content"].keyword() == to;
}

void read_metaspace(const Setting& step, TokenizerDefinition& definition) {
  if (step["replacement"].keyword() != kSpaceMark) step["replacement"].reject("must be U+2581");
  const std::string scheme =
      step["add_prefix_space"].value_or(true) ? step["prepend_scheme"].keyword("always") : "never";
  if (scheme != "always" && scheme != "first" && scheme != "never")
    refuse(step["prepend_scheme"], "always, first, never");
  definition.marks_spaces_late = true;
  if (scheme != "never") definition.space_prefix = scheme == "first" ? SpacePrefix::kFirst : SpacePrefix::kAlways;
  if (step["split"].value_or(true)) {
    definition.pre_tokenizer.splits.push_back(
        {Pattern(fmt::format("[ {}]", kSpaceMark)), Split::Behavior::kMergedWithNext});
  }
}

// The stages around a byte fallback. Gemma's normalizer marks spaces. Llama 2's and Phi-3's also puts one at the start,
// which the decoder takes off again; Mistral 7B has Metaspace for both.
void read_space_marks(const Setting& settings, TokenizerDefinition& definition) {
  const std::vector<Setting> normalizers = steps_of(settings["normalizer"], "normalizers");
  const std::vector<Setting> splitters = steps_of(settings["pre_tokenizer"], "pretokenizers");
  const bool prepends = normalizers.size() == 2 && normalizers.front()["type"].keyword() == "prepend" &&
                        normalizers.front()["prepend"].keyword() == kSpaceMark;
  if (normalizers.empty() && splitters.size() == 1 && splitters.front()["type"].keyword() == "metaspace") {
    read_metaspace(splitters.front(), definition);
  } else if ((normalizers.size() != 1 && !prepends) || !replaces(normalizers.back(), " ", kSpaceMark)) {
    settings["model"]["byte_fallback"].reject(
        "is not supported unless the normalizer only replaces each space by U+2581 and may prepend one, or Metaspace "
        "alone does that");
  }
  if (prepends) definition.space_prefix = SpacePrefix::kNormalizer;
  if (settings["model"]["ignore_merges"].value_or(false))
    settings["model"]["ignore_merges"].reject("is not supported with byte_fallback");
  bool is_fused = false;
  for (const Setting& step : steps_of(settings["decoder"], "decoders")) {
    const std::string type = step["type"].keyword();
    is_fused = is_fused || type == "fuse";
    if (type == "strip" && is_fused && step["content"].keyword() == " " && step["start"].value_or(0) == 1 &&
        step["stop"].value_or(0) == 0) {
      definition.strips_first_space = true;
    } else if (type != "bytefallback" && type != "fuse" && !replaces(step, kSpaceMark, " ")) {
      refuse(step["type"], "Replace of U+2581 by a space, ByteFallback, Fuse, and then Strip of one leading space");
    }
  }
}

// The byte that a token such as <0x0A> stands for.
std::optional<uint8_t> fallback_byte(std::string_view token) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  if (token.size() != 6 || !token.starts_with("<0x") || token.back() != '>') return std::nullopt;
  const size_t high = kDigits.find(token[3]);
  const size_t low = kDigits.find(token[4]);
  if (high == std::string_view::npos || low == std::string_view::npos) return std::nullopt;
  return static_cast<uint8_t>(16 * high + low);
}

PreTokenizer read_pre_tokenizer(const Setting& stage, bool has_byte_fallback) {
  const std::vector<Setting> steps = steps_of(stage, "pretokenizers");
  if (steps.size() > kMaxSplits) stage.reject(fmt::format("has more than {} steps", kMaxSplits));
  PreTokenizer result;
  bool byte_level = false;
  for (const Setting& step : steps) {
    const std::string type = step["type"].keyword();
    if (byte_level) step.reject("is not supported after ByteLevel");
    if (type == "split") {
      result.splits.push_back(
          {read_pattern(step["pattern"]), read_behavior(step["behavior"]), step["invert"].value_or(false)});
    } else if (type == "digits") {
      const bool individual = step["individual_digits"].value_or(false);
      result.splits.push_back(
          {Pattern(kDigitPattern), individual ? Split::Behavior::kIsolated : Split::Behavior::kContiguous});
    } else if (type == "bytelevel" && !has_byte_fallback) {
      byte_level = true;
      result.add_prefix_space = step["add_prefix_space"].value_or(true);
      if (step["use_regex"].value_or(true)) result.splits_after_prefix.push_back({Pattern(kGpt2Pattern)});
    } else {
      refuse(step["type"], has_byte_fallback ? "Split, Digits" : "Split, Digits, ByteLevel");
    }
  }
  if (!byte_level && !has_byte_fallback)
    stage.reject("has no ByteLevel step, which a model without byte_fallback needs");
  return result;
}

void read_template(const Setting& processor, TokenizerDefinition& definition) {
  int texts = 0;
  for (const Setting& piece : processor["single"].items()) {
    if (piece["Sequence"]) {
      ++texts;
      continue;
    }
    const Setting ids = processor["special_tokens"][piece["SpecialToken"]["id"].as<std::string>()]["ids"];
    if (!ids) ids.reject("is missing");
    for (const Setting& id : ids.items()) {
      if (id.as<int>() < 0 || id.as<int>() >= definition.model.vocabulary.size()) id.reject("is not in the vocabulary");
      (texts == 0 ? definition.prefix : definition.suffix).push_back(id.as<int>());
    }
  }
  if (texts != 1) processor["single"].reject("must hold the text once");
}

void read_post_processor(const Setting& stage, TokenizerDefinition& definition) {
  bool has_template = false;
  for (const Setting& step : steps_of(stage, "processors")) {
    const std::string type = step["type"].keyword();
    if (type == "bytelevel") continue;  // changes offsets only
    if (type != "templateprocessing") refuse(step["type"], "TemplateProcessing, ByteLevel");
    if (std::exchange(has_template, true)) step.reject("is not supported after another TemplateProcessing");
    read_template(step, definition);
  }
}

// Turns the file's spellings of tokens into bytes and ids.
class ModelReader {
 public:
  ModelReader(const TokenizerDocument& document, BpeModel& model)
      : document_(document), settings_(document.settings["model"]), model_(model) {}

  void read_vocabulary() {
    model_.vocabulary = Vocabulary(document_.tokens.size());
    for (size_t i = 0; i < document_.tokens.size(); ++i) {
      const std::string_view token = document_.tokens[i];
      const int32_t id = document_.token_ids[i];
      if (!model_.vocabulary.bytes(id).empty()) settings_["vocab"].reject(fmt::format("has the id {} twice", id));
      if (decode(token)) {
        model_.vocabulary.add(id, bytes_);
      } else {
        model_.vocabulary.add_for_decoding(id, bytes_);
        verbatim_ids_[token] = id;
      }
    }
  }

  void read_merges() {
    const size_t count = document_.merge_halves.size() / 2;
    model_.merges = MergeTable(count);
    std::string joined;
    for (uint32_t rank = 0; rank < count; ++rank) {
      const auto id_of = [&](std::string_view token) {
        const std::optional<int32_t> id = find(token);
        if (!id) settings_["merges"].reject(fmt::format("needs {}, which is not in the vocabulary", in_quotes(token)));
        return *id;
      };
      const std::string_view left = document_.merge_halves[2 * rank];
      const std::string_view right = document_.merge_halves[2 * rank + 1];
      const int32_t left_id = id_of(left);
      const int32_t right_id = id_of(right);
      if (model_.byte_fallback && right.starts_with(kSpaceMark)) {
        std::bitset<256>& joins_space = model_.byte_fallback->joins_space;
        joins_space.set(static_cast<uint8_t>(left.empty() ? 0 : model_.vocabulary.bytes(left_id).back()));
      }
      // What comes of such a merge no longer says which bytes of the text it ends in.
      if (model_.byte_fallback && (fallback_byte(left) || fallback_byte(right)))
        model_.byte_fallback->joins_space.set();
      model_.merges.add(left_id, right_id, {rank, id_of(joined.assign(left).append(right))});
    }
  }

  void read_options() {
    if (model_.byte_fallback) return read_fallback_bytes(*model_.byte_fallback);
    model_.ignore_merges = settings_["ignore_merges"].value_or(false);
    model_.fuse_unknown = settings_["fuse_unk"].value_or(false);
    const Setting unknown = settings_["unk_token"];
    if (!unknown) return;
    model_.unknown = find(unknown.as<std::string>());
    for (int byte = 0; byte < 256 && !model_.unknown; ++byte) {
      if (!model_.vocabulary.find(std::string(1, static_cast<char>(byte)))) unknown.reject("is not in the vocabulary");
    }
  }

  // The file's own, and then those that transformers adds from the files beside it.
  void read_added_tokens(const TokenizerSettings& beside, TokenizerDefinition& definition) {
    std::set<int> stated_ids;
    for (const Setting& entry : document_.settings["added_tokens"].items()) {
      add_token(read_added_token(entry, false), definition);
      stated_ids.insert(entry["id"].value_or(-1));
    }
    for (const AddedToken& token : beside.numbered) {
      if (!beside.numbered_yield || !stated_ids.contains(token.id)) add_token(token, definition);
    }
    definition.first_unstated_id = model_.vocabulary.size();
    const auto add_special = [&](const AddedToken& token) {
      if (beside.redefines_special_tokens) {
        add_token({.content = token.content, .special = true}, definition);
      } else if (!places_.contains(token.content)) {
        add_token(token, definition);
      }
    };
    for (const auto& [name, token] : beside.named_tokens) {
      add_special(token);
      if (const auto place = places_.find(token.content); place != places_.end()) {
        definition.added_tokens[place->second].special = true;
      }
    }
    for (const AddedToken& token : beside.extra_tokens) add_special(token);
  }

 private:
  // With a token for every byte, nothing is unknown.
  void read_fallback_bytes(ByteFallback& fallback) {
    if (!find(kSpaceMark)) settings_["vocab"].reject("has no token U+2581, which byte_fallback needs for a space");
    for (size_t byte = 0; byte < fallback.ids.size(); ++byte) {
      const std::string token = fmt::format("<0x{:02X}>", byte);
      std::optional<int32_t> id = find(token);
      if (!id) id = model_.vocabulary.find(std::string(1, static_cast<char>(byte)));
      if (!id) settings_["vocab"].reject(fmt::format("has no token {}, which byte_fallback needs", token));
      fallback.ids[byte] = *id;
    }
  }

  // Like the library, this numbers new tokens in order from the end of the vocabulary, whatever ids the files state.
  void add_token(AddedToken token, TokenizerDefinition& definition) {
    if (token.content.empty()) return;
    std::vector<AddedToken>& tokens = definition.added_tokens;
    const auto [place, is_new] = places_.try_emplace(token.content, tokens.size());
    if (!is_new) {
      AddedToken& earlier = tokens[place->second];
      token.id = earlier.id;
      token.special |= earlier.special;
      earlier = std::move(token);
      return;
    }
    const std::optional<int32_t> known = find(token.content);
    token.id = known ? *known : static_cast<int32_t>(document_.tokens.size()) + new_tokens_++;
    if (!known) {
      const auto reject = [&](std::string_view problem) {
        document_.settings["added_tokens"].reject(
            fmt::format("has no room for {}, {}", in_quotes(token.content), problem));
      };
      if (token.id >= Vocabulary::kMaxSize) reject("which is one token too many");
      if (!model_.vocabulary.bytes(token.id).empty()) reject("which would take the id of another token");
      const std::optional<NormalForm>& form = definition.normal_form;
      std::string text = token.normalized && form ? normalize(token.content, *form) : token.content;
      if (token.normalized && definition.space_prefix == SpacePrefix::kNormalizer) text.insert(0, kSpaceMark);
      decode(text);
      model_.vocabulary.add_for_decoding(token.id, bytes_);
    }
    tokens.push_back(std::move(token));
  }

  // Leaves in `bytes_` what the token decodes to. False if no run of bytes or characters spells it, so that merging
  // never starts from it.
  bool decode(std::string_view token) {
    bytes_.clear();
    if (!model_.byte_fallback) {
      if (append_bytes(token, bytes_)) return true;
      bytes_ = token;
      return false;
    }
    const std::optional<uint8_t> byte = fallback_byte(token);
    bytes_ = byte ? std::string(1, static_cast<char>(*byte)) : unmark_spaces(token);
    return !byte && token.find(' ') == std::string_view::npos;
  }

  std::optional<int32_t> find(std::string_view token) {
    if (decode(token)) return model_.vocabulary.find(bytes_);
    const auto found = verbatim_ids_.find(token);
    return found == verbatim_ids_.end() ? std::nullopt : std::optional(found->second);
  }

  const TokenizerDocument& document_;
  Setting settings_;
  BpeModel& model_;
  std::unordered_map<std::string_view, int32_t> verbatim_ids_;
  std::unordered_map<std::string, size_t> places_;  // among the added tokens
  int32_t new_tokens_ = 0;
  std::string bytes_;
};

}  // namespace

TokenizerDefinition read_tokenizer_json(const std::filesystem::path& path, const TokenizerSettings& beside) {
  const TokenizerDocument document = TokenizerDocument::load(path);
  const Setting& settings = document.settings;
  require_plain_bpe(settings["model"]);
  TokenizerDefinition definition;
  definition.marks_spaces = settings["model"]["byte_fallback"].value_or(false);
  if (definition.marks_spaces) {
    read_space_marks(settings, definition);
    definition.model.byte_fallback.emplace();
  } else {
    definition.normal_form = read_normal_form(settings["normalizer"]);
    for (const Setting& step : steps_of(settings["decoder"], "decoders")) {
      if (step["type"].keyword() != "bytelevel") refuse(step["type"], "ByteLevel");
    }
  }
  if (!definition.marks_spaces_late)
    definition.pre_tokenizer = read_pre_tokenizer(settings["pre_tokenizer"], definition.marks_spaces);
  if (definition.space_prefix == SpacePrefix::kNone)
    definition.pre_tokenizer.add_prefix_space = beside.adds_prefix_space(definition.pre_tokenizer.add_prefix_space);
  ModelReader reader(document, definition.model);
  reader.read_vocabulary();
  reader.read_merges();
  reader.read_options();
  reader.read_added_tokens(beside, definition);
  read_post_processor(settings["post_processor"], definition);
  return definition;
}

}  // namespace nybble
