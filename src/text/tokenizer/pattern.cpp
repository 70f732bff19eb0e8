#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "base/error.h"

namespace nybble {
namespace {

bool is_alphanumeric(char c) { return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

// From Oniguruma's Ruby syntax to PCRE2's.
class Translator {
 public:
  explicit Translator(std::string_view expression) : rest_(expression) {}

  std::string translate() && {
    // A search for trailing space would start anew at each space of a run that is not trailing.
    if (rest_ == R"(\s+$)") return R"(\p{White_Space}+$|\p{White_Space}++(*SKIP)(*FAIL))";
    while (!rest_.empty()) {
      if (rest_[0] == '\\') {
        escape();
      } else if (in_class_) {
        class_member();
      } else {
        operator_or_literal();
      }
    }
    return std::move(output_);
  }

 private:
  void copy(size_t size) { replace(size, rest_.substr(0, size)); }

  void replace(size_t size, std::string_view replacement) {
    output_ += replacement;
    rest_.remove_prefix(std::min(size, rest_.size()));
  }

  [[noreturn]] void refuse(size_t size) const { fail("'{}' is not supported", rest_.substr(0, size)); }

  void escape() {
    const char letter = rest_.size() > 1 ? rest_[1] : '\\';
    if (letter == 's' || letter == 'S') {
      // PCRE2's own \s takes U+180E too.
      replace(2, letter == 's' ? R"(\p{White_Space})" : R"(\P{White_Space})");
    } else if (letter == 'd' || letter == 'D') {
      replace(2, letter == 'd' ? R"(\p{Nd})" : R"(\P{Nd})");
    } else if (letter == 'u') {
      replace(6, fmt::format("\\x{{{}}}", rest_.substr(2, 4)));
    } else if (letter == 'p' || letter == 'P' || letter == 'x') {
      braced_escape(letter);
    } else if (is_alphanumeric(letter) && std::string_view("tnrfAz").find(letter) == std::string_view::npos) {
      refuse(2);
    } else {
      copy(2);
    }
  }

  void braced_escape(char letter) {
    const size_t close = rest_.find('}');
    if (rest_.substr(2, 1) != "{" || close == std::string_view::npos) {
      const bool ascii_code = letter == 'x' && rest_.size() > 2 && rest_[2] >= '0' && rest_[2] <= '7';
      if (!ascii_code) refuse(4);
      return copy(2);
    }
    const std::string_view name = rest_.substr(3, close - 3);
    if (letter == 'x' || name.size() <= 2) return copy(close + 1);
    // To PCRE2, a script's bare name also means the characters that it shares with others.
    replace(close + 1, fmt::format("\\{}{{sc:{}}}", letter, name));
  }

  void class_member() {
    if (rest_.starts_with("&&") || rest_[0] == '[') refuse(2);
    in_class_ = rest_[0] != ']';
    copy(1);
  }

  void operator_or_literal() {
    if (rest_[0] == '[') {
      in_class_ = true;
      copy(rest_.starts_with("[^") ? 2 : 1);
      if (rest_.starts_with(']')) copy(1);
      return;
    }
    if (rest_.starts_with("(?")) {
      constexpr std::string_view kGroups[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
      if (std::ranges::none_of(kGroups, [&](std::string_view group) { return rest_.starts_with(group); })) refuse(4);
    }
    // The two engines read these differently: after a count, "+" is a second repeat to one and possessive to the other.
    if (rest_.starts_with("}+") || rest_.starts_with("}?") || rest_.starts_with("{,") || rest_.starts_with("(*")) {
      refuse(2);
    }
    copy(1);
  }

  std::string_view rest_;
  std::string output_;
  bool in_class_ = false;
};

std::string describe(int status) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(status, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

// Empty if no character needs one.
std::string with_stand_ins(std::string_view text) {
  std::string copy;
  size_t copied = 0;
  for (size_t position = 0; position < text.size();) {
    const size_t begin = position;
    const char32_t character = next_character(text, position);
    if (character < 0x80 || stand_in(character) == character) continue;
    copy += ByteRange{copied, begin}.of(text);
    append_utf8(copy, stand_in(character));
    copied = position;
  }
  if (copied > 0) copy += text.substr(copied);
  return copy;
}

class Searcher {
 public:
  // Whether there is a match at or after `from`.
  bool search(const pcre2_code* code, std::string_view text, size_t from, ByteRange& match) {
    if (!data_ || !context_) throw std::bad_alloc();
    // Room to step back over the whole text many times, yet an end to a pattern that takes exponential time.
    pcre2_set_match_limit(context_.get(), std::min<uint64_t>(10'000'000 + 64 * text.size(), UINT32_MAX));
    const int status = pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                   PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
    if (status == PCRE2_ERROR_NOMATCH) return false;
    if (status < 0) fail("the tokenizer's pattern cannot split this text: {}", describe(status));
    const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data_.get());
    match = {offsets[0], offsets[1]};
    return true;
  }

 private:
  std::shared_ptr<pcre2_match_data> data_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::shared_ptr<pcre2_match_context> context_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

Pattern::Pattern(std::string_view expression) {
  const std::string translated = "(*LF)" + Translator(expression).translate();
  uses_properties_ = translated.find("\\p") != std::string::npos || translated.find("\\P") != std::string::npos;
  int status = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &status, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("{}", describe(status));
  // Where the system forbids it, matching is the same and slower.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

Pattern Pattern::literal(std::string_view text) {
  std::string expression;
  for (size_t position = 0; position < text.size();) {
    expression += fmt::format("\\x{{{:X}}}", static_cast<uint32_t>(next_character(text, position)));
  }
  return Pattern(expression);
}

void Pattern::for_each_match(std::string_view text, FunctionRef<void(ByteRange)> visit) const {
  thread_local Searcher searcher;
  const std::string replaced = uses_properties_ ? with_stand_ins(text) : std::string();
  if (!replaced.empty()) text = replaced;
  ByteRange match;
  size_t previous_end = std::string_view::npos;
  for (size_t from = 0; from < text.size() && searcher.search(code_.get(), text, from, match);) {
    if (match.end != previous_end) visit(match);
    from = previous_end = match.end;
    if (match.begin == match.end && from < text.size()) next_character(text, from);
  }
}

}  // namespace nybble
