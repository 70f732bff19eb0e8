#pragma once

// Reads messages from a terminal through libedit, with editing, history and pasting, for the chat of `nybble run`. It
// draws on standard error, so that standard output holds the answers alone.

#include <histedit.h>

#include <clocale>
#include <cwchar>
#include <memory>
#include <optional>
#include <string>

namespace nybble::cli {

class LineEditor {
 public:
  // History outlives the process only if `history_file` is not empty.
  explicit LineEditor(std::string history_file);

  // A message, which may have several lines. It is empty after Ctrl-C, and absent at the end of the input.
  std::optional<std::string> read();

 private:
  // libedit takes its encoding from the locale, and a prompt must be UTF-8 whatever LANG says.
  class Utf8Locale {
   public:
    Utf8Locale();
    Utf8Locale(const Utf8Locale&) = delete;
    Utf8Locale& operator=(const Utf8Locale&) = delete;
    ~Utf8Locale();

   private:
    locale_t own_;
    locale_t outer_;
  };

  static unsigned char drop_message(EditLine* editor, wint_t key);
  void bind_keys();
  void remember(const std::string& message);

  Utf8Locale locale_;
  std::string history_file_;
  bool is_dropped_ = false;  // by Ctrl-C
  std::unique_ptr<History, void (*)(History*)> history_;
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_;
};

}  // namespace nybble::cli
