#include "options/arguments.h"

#include <algorithm>

#include "options/usage_error.h"

namespace nybble::options {
namespace {

// A negative number is a value, and so is a phrase that happens to start with a dash.
bool looks_like_flag(std::string_view word) {
  if (word.size() < 2 || word.front() != '-') return false;
  const bool is_number = word.find_first_not_of("0123456789.", 1) == std::string_view::npos;
  return !is_number && word.substr(0, word.find('=')).find(' ') == std::string_view::npos;
}

// NAME[.KEY...][=VALUE]
struct FlagWord {
  std::string name;
  std::string key_path;
  std::optional<std::string> value;
};

FlagWord split_flag_word(const std::string& word) {
  const size_t equals = std::min(word.find('='), word.size());
  const size_t dot = std::min(word.find('.'), equals);
  FlagWord parts{.name = word.substr(0, dot), .key_path = word.substr(dot, equals - dot)};
  if (equals < word.size()) parts.value = word.substr(equals + 1);
  return parts;
}

// Errors name flags and never repeat a value, since any stray word could be a key.
class ArgumentReader {
 public:
  ArgumentReader(const std::vector<std::string>& words, const FlagNames& names) : words_(words), names_(names) {}

  std::vector<GivenFlag> read() && {
    bool flags_have_ended = false;
    while (next_ < words_.size()) {
      const std::string& word = words_[next_++];
      if (!flags_have_ended && word == "--") {
        flags_have_ended = true;
      } else if (!flags_have_ended && looks_like_flag(word)) {
        read_flag(word);
      } else {
        read_model(word);
      }
    }
    return std::move(given_);
  }

 private:
  void read_model(const std::string& word) {
    if (word.starts_with('-') && word.find(' ') != std::string::npos) {
      fail_usage("{} and its value must be two arguments, or be joined by =", printable_name(word));
    }
    add({.flag = names_.find("--model").value().flag, .values = {word}});
  }

  void read_flag(const std::string& word) {
    FlagWord parts = split_flag_word(word);
    std::optional<FlagNames::Spelling> spelling = names_.find(parts.name);
    if (!spelling) {
      // A flag of one letter may touch its value, as in -O3.
      spelling = names_.find(word.substr(0, 2));
      if (!spelling || spelling->flag->arity != Arity::kOne) reject_unknown(word);
      parts = {.value = word.substr(2)};
    }
    // A key's value may start with a dash.
    if (!parts.key_path.empty() && !parts.value && next_ < words_.size()) parts.value = words_[next_++];

    const Flag& flag = *spelling->flag;
    GivenFlag given{.flag = &flag, .key_path = parts.key_path};
    if (flag.arity == Arity::kSwitch) {
      if (parts.value) fail_usage("{} takes no value", spelling->text);
      given.values = {spelling->turns_off ? "false" : "true"};
    } else {
      given.values = parts.value ? std::vector{*parts.value} : take_values(flag);
    }
    add(std::move(given));
  }

  std::vector<std::string> take_values(const Flag& flag) {
    std::vector<std::string> values;
    while (next_ < words_.size() && !looks_like_flag(words_[next_])) {
      values.push_back(words_[next_++]);
      if (flag.arity != Arity::kSeveral) break;
    }
    if (values.empty() && flag.arity != Arity::kOptional) {
      fail_usage("{0} needs a value; one that starts with a dash is written {0}=VALUE", flag.name);
    }
    return values;
  }

  void add(GivenFlag given) {
    if (given.flag->name == "--model") {
      if (model_ && model_ != given.values.front()) {
        fail_usage("unexpected argument after {}; serve takes one MODEL", previous_name());
      }
      model_ = given.values.front();
    }
    given_.push_back(std::move(given));
  }

  [[noreturn]] void reject_unknown(const std::string& word) const {
    if (!given_.empty() && given_.back().flag->is_secret()) {
      fail_usage("the flag after {} is unknown; it is not shown, in case it is a key", previous_name());
    }
    fail_usage("unknown flag {}", printable_name(word));
  }

  std::string previous_name() const {
    const std::string& name = given_.back().flag->name;
    return name == "--model" ? "MODEL" : name;
  }

  const std::vector<std::string>& words_;
  const FlagNames& names_;
  size_t next_ = 0;
  std::optional<std::string> model_;
  std::vector<GivenFlag> given_;
};

}  // namespace

std::vector<GivenFlag> read_arguments(const std::vector<std::string>& words, const FlagNames& names) {
  return ArgumentReader(words, names).read();
}

}  // namespace nybble::options
