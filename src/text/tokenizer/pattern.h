#pragma once

// Regular expressions for the pre-tokenizer, over PCRE2.

#include <memory>
#include <string>
#include <string_view>

#include "base/function_ref.h"
#include "text/tokenizer/unicode.h"

struct pcre2_real_code_8;

namespace nybble {

// A regular expression with the meaning that Oniguruma, the engine of the `tokenizers` library, gives it.
// Syntax that PCRE2 would read otherwise is translated or refused.
class Pattern {
 public:
  explicit Pattern(std::string_view expression);
  static Pattern literal(std::string_view text);

  // Visits the matches in valid UTF-8, from left to right. The visitor may use patterns too.
  void for_each_match(std::string_view text, FunctionRef<void(ByteRange)> visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  bool uses_properties_ = false;
};

}  // namespace nybble
