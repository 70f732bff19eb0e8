#include "text/tokenizer/tokenizer_settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <set>

#include "base/json_value.h"

namespace nybble {
namespace {

// In the order in which transformers numbers those that the vocabulary lacks.
constexpr std::array<std::string_view, 7> kStandardNames = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                            "pad_token", "cls_token", "mask_token"};

// The classes of transformers that build their own byte-level tokenizer from the config.
struct TokenizerClass {
  std::string_view name;
  std::array<std::string_view, 3> end_of_text_names;  // that stand for <|endoftext|> unless the config has them
  bool redefines_special_tokens;
};

constexpr std::array<TokenizerClass, 3> kClasses = {{
    {"gpt2tokenizer", {"bos_token", "eos_token", "unk_token"}, false},
    {"qwen2tokenizer", {"eos_token", "unk_token", "pad_token"}, true},
    {"qwen3_5tokenizer", {"eos_token", "unk_token", "pad_token"}, false},
}};

// These take tokenizer.json as it is. So does Llama's, if that file is byte-level, and Gemma's builds the same.
constexpr std::array<std::string_view, 4> kPlainClasses = {"pretrainedtokenizer", "tokenizersbackend", "gemmatokenizer",
                                                           "llamatokenizer"};

std::string class_name(const Setting& config) {
  std::string name = config["tokenizer_class"].keyword();
  if (name.ends_with("fast")) name.resize(name.size() - 4);
  return name;
}

const TokenizerClass* find_class(const Setting& config) {
  const auto* found = std::ranges::find(kClasses, class_name(config), &TokenizerClass::name);
  return found == kClasses.end() ? nullptr : found;
}

bool is_token(const Setting& value) { return value.is_string() || (value.is_object() && value["content"].is_string()); }

// Collects the names of special tokens over several files. A later file wins.
class TokenNames {
 public:
  void set(const std::string& name, const Setting& value) {
    if (!is_token(value)) return;
    AddedToken token = read_added_token(value, true);
    token.special = true;
    const auto [place, is_new] = places_.try_emplace(name, tokens_.size());
    if (is_new) tokens_.emplace_back();
    tokens_[place->second] = {name, std::move(token)};
  }

  void read(const Setting& file) {
    for (const auto& [name, value] : file.entries()) {
      if (name.ends_with("_token")) set(name, value);
    }
    for (const char* key : {"model_specific_special_tokens", "extra_special_tokens"}) {
      if (!file[key].is_object()) continue;
      for (const auto& [name, value] : file[key].entries()) set(name, value);
    }
  }

  std::vector<std::pair<std::string, AddedToken>> take() {
    std::ranges::stable_sort(tokens_, {},
                             [](const auto& entry) { return std::ranges::find(kStandardNames, entry.first); });
    return std::move(tokens_);
  }

 private:
  std::vector<std::pair<std::string, AddedToken>> tokens_;
  std::map<std::string, size_t> places_;
};

void append_tokens(const Setting& list, std::vector<AddedToken>& tokens) {
  if (!list.is_array()) return;
  for (const Setting& entry : list.items()) tokens.push_back(read_added_token(entry, true));
}

std::vector<AddedToken> read_decoder(const Setting& decoder) {
  std::vector<AddedToken> tokens;
  for (const auto& [key, entry] : decoder.entries()) {
    AddedToken& token = tokens.emplace_back(read_added_token(entry, false));
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token.id);
    if (error != std::errc() || end != key.data() + key.size()) entry.reject("has no id for its key");
  }
  return tokens;
}

std::vector<AddedToken> read_older_list(const Setting& file, const TokenizerSettings& settings) {
  std::set<std::string_view> special;
  for (const auto& [name, token] : settings.named_tokens) special.insert(token.content);
  for (const AddedToken& token : settings.extra_tokens) special.insert(token.content);
  std::vector<AddedToken> tokens;
  for (const auto& [content, id] : file.entries()) {
    const bool is_special = special.contains(content);
    tokens.push_back({.id = id.as<int>(), .content = content, .special = is_special, .normalized = !is_special});
  }
  return tokens;
}

// transformers replaces the split pattern only of a Mistral model that its older versions saved.
bool may_need_mistral_pattern(const Setting& model) {
  const std::string type = model["model_type"].keyword("mistral");
  const bool is_mistral = type.starts_with("mistral") || type == "ministral" || type == "voxtral" || type == "pixtral";
  return model && is_mistral && model["transformers_version"].keyword("4.").starts_with("4.");
}

}  // namespace

AddedToken read_added_token(const Setting& entry, bool special) {
  if (entry.is_string()) return {.content = entry.as<std::string>(), .special = special, .normalized = !special};
  AddedToken token{.content = entry["content"].as<std::string>(), .special = entry["special"].value_or(special)};
  token.normalized = entry["normalized"].value_or(!token.special);
  token.single_word = entry["single_word"].value_or(false);
  token.lstrip = entry["lstrip"].value_or(false);
  token.rstrip = entry["rstrip"].value_or(false);
  return token;
}

TokenizerSettings TokenizerSettings::load(const std::filesystem::path& folder) {
  TokenizerSettings settings{.folder = folder, .config = Setting::load_if_present(folder / "tokenizer_config.json")};
  const Setting& config = settings.config;
  // The two older files count only where this key is missing, and the map then wins over the config.
  const Setting decoder = config["added_tokens_decoder"];
  const Setting map = decoder ? Setting() : Setting::load_if_present(folder / "special_tokens_map.json");

  TokenNames names;
  if (const TokenizerClass* known = find_class(config)) {
    settings.redefines_special_tokens = known->redefines_special_tokens;
    for (const std::string_view name : known->end_of_text_names) {
      if (!config.json().contains(name)) names.set(std::string(name), Setting("<|endoftext|>", ""));
    }
  }
  std::error_code ignored;
  settings.is_tekken = std::filesystem::exists(folder / "tekken.json", ignored) &&
                       !std::filesystem::exists(folder / "tokenizer.json", ignored);
  if (settings.is_tekken) names.read(Setting(Json{{"bos_token", "<s>"}, {"eos_token", "</s>"}}, ""));
  names.read(config);
  names.read(map);
  settings.named_tokens = names.take();

  append_tokens(config["extra_special_tokens"], settings.extra_tokens);
  if (settings.extra_tokens.empty()) append_tokens(config["additional_special_tokens"], settings.extra_tokens);
  append_tokens(map["extra_special_tokens"], settings.extra_tokens);
  settings.numbered_yield = !decoder;
  settings.numbered = decoder ? read_decoder(decoder)
                              : read_older_list(Setting::load_if_present(folder / "added_tokens.json"), settings);
  std::ranges::stable_sort(settings.numbered, {}, &AddedToken::id);
  if (settings.extra_tokens.empty()) append_tokens(map["additional_special_tokens"], settings.extra_tokens);
  return settings;
}

void TokenizerSettings::require_supported(bool is_tiktoken) const {
  const auto refuse_if_true = [&](const char* key, std::string_view reason) {
    if (config[key].value_or(false)) config[key].reject(std::string("is not supported: ").append(reason));
  };
  refuse_if_true("split_special_tokens", "it would also split the chat template's own special tokens");
  if (config["clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"].value_or(false)) {
    refuse_if_true("clean_up_tokenization_spaces", "replies keep the spaces that the model wrote");
  }
  if (!config["fast_tokenizer_files"].json().empty()) {
    config["fast_tokenizer_files"].reject("is not supported: only tokenizer.json is read");
  }
  if (config["fix_mistral_regex"] && may_need_mistral_pattern(Setting::load_if_present(folder / "config.json"))) {
    refuse_if_true("fix_mistral_regex", "save the tokenizer with transformers 5, which puts the pattern in the file");
  }
  // Beside tokenizer.json, transformers ignores these for its post-processor.
  if (is_tiktoken) {
    for (const char* key : {"add_bos_token", "add_eos_token"}) refuse_if_true(key, "Kimi's tokenizer adds no token");
  }
}

bool TokenizerSettings::adds_prefix_space(bool in_tokenizer_json) const {
  const Setting setting = config["add_prefix_space"];
  if (setting.value_or(in_tokenizer_json) == in_tokenizer_json) return in_tokenizer_json;
  if (find_class(config) != nullptr) return !in_tokenizer_json;
  if (std::ranges::count(kPlainClasses, class_name(config)) > 0) return in_tokenizer_json;
  setting.reject("disagrees with tokenizer.json, and tokenizer_class does not say which of them counts");
}

const AddedToken* TokenizerSettings::named(std::string_view name) const {
  const auto found = std::ranges::find_if(named_tokens, [&](const auto& entry) { return entry.first == name; });
  return found == named_tokens.end() ? nullptr : &found->second;
}

}  // namespace nybble
