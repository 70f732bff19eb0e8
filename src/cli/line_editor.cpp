#include "cli/line_editor.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"

namespace nybble::cli {
namespace {

constexpr int kHistoryEntries = 1000;
constexpr std::wstring_view kPasteEnd = L"\033[201~";

// While one lives, the terminal marks the start and the end of what is pasted.
class BracketedPaste {
 public:
  BracketedPaste() { set("\033[?2004h"); }
  BracketedPaste(const BracketedPaste&) = delete;
  BracketedPaste& operator=(const BracketedPaste&) = delete;
  ~BracketedPaste() { set("\033[?2004l"); }

 private:
  void set(const char* sequence) const {
    if (is_offered_) std::fputs(sequence, stderr);
  }

  bool is_offered_ = ::isatty(STDERR_FILENO) != 0 && environment_variable("TERM").value_or("dumb") != "dumb";
};

// libedit has no such mode, and would take a pasted line break for Enter and a tab for a key.
unsigned char insert_paste(EditLine* editor, wint_t /*key*/) {
  std::wstring text;
  for (wchar_t next = 0; !text.ends_with(kPasteEnd);) {
    if (el_wgetc(editor, &next) != 1) return CC_ERROR;
    if (next != 0) text += next == L'\r' ? L'\n' : next;
  }
  text.resize(text.size() - kPasteEnd.size());
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

unsigned char insert_line_break(EditLine* editor, wint_t /*key*/) {
  el_winsertstr(editor, L"\n");
  return CC_REFRESH;
}

EditLine* open_editor() {
  // The wheel's libtinfo does not know where Debian keeps the common terminals. An empty entry stands for its own
  // place.
  ::setenv("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:", 0);
  return el_init("nybble", stdin, stderr, stderr);
}

const char* first_prompt(EditLine* /*editor*/) { return "> "; }
const char* later_prompt(EditLine* /*editor*/) { return ". "; }

}  // namespace

LineEditor::Utf8Locale::Utf8Locale()
    : own_(::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr)), outer_(::uselocale(own_)) {}

LineEditor::Utf8Locale::~Utf8Locale() {
  ::uselocale(outer_);
  if (own_ != nullptr) ::freelocale(own_);
}

LineEditor::LineEditor(std::string history_file)
    : history_file_(std::move(history_file)), history_(history_init(), history_end), editor_(open_editor(), el_end) {
  if (!history_ || !editor_) throw std::bad_alloc();
  HistEvent event{};
  history(history_.get(), &event, H_SETSIZE, kHistoryEntries);
  history(history_.get(), &event, H_SETUNIQUE, 1);
  // Saving would overwrite whatever else the file holds.
  if (std::error_code absent; std::filesystem::exists(history_file_, absent) &&
                              std::filesystem::file_size(history_file_, absent) > 0 &&
                              history(history_.get(), &event, H_LOAD, history_file_.c_str()) < 0) {
    fail("--history: {} is not a readable history file", history_file_);
  }
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_SIGNAL, 1);  // it restores the terminal on a signal, and follows the window's size
  bind_keys();
  el_source(editor_.get(), nullptr);  // ~/.editrc
}

// Ends the line as Enter does, so that libedit leaves the cursor below it.
unsigned char LineEditor::drop_message(EditLine* editor, wint_t /*key*/) {
  void* self = nullptr;
  el_get(editor, EL_CLIENTDATA, &self);
  static_cast<LineEditor*>(self)->is_dropped_ = true;
  const LineInfoW* line = el_wline(editor);
  el_cursor(editor, static_cast<int>(line->lastchar - line->cursor));
  el_winsertstr(editor, L"^C");
  el_wpush(editor, L"\n");
  return CC_REFRESH;
}

void LineEditor::bind_keys() {
  EditLine* editor = editor_.get();
  el_set(editor, EL_EDITOR, "emacs");
  el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert pasted text", insert_paste);
  el_wset(editor, EL_ADDFN, L"insert-line-break", L"Begin another line", insert_line_break);
  el_wset(editor, EL_ADDFN, L"drop-message", L"Discard what has been typed", drop_message);
  el_set(editor, EL_CLIENTDATA, this);
  // While editing, Ctrl-C is a key. As a signal it would be lost whenever it came between two reads.
  el_set(editor, EL_SETTY, "-d", "-intr", nullptr);
  // Beside those three, the keys that people know from readline.
  for (const auto& [key, function] : {std::pair{"\\e[200~", "insert-paste"},
                                      {"\\e\\r", "insert-line-break"},
                                      {"\\e\\n", "insert-line-break"},
                                      {"^C", "drop-message"},
                                      {"^R", "em-inc-search-prev"},
                                      {"^W", "ed-delete-prev-word"},
                                      {"\\e[3~", "ed-delete-next-char"},
                                      {"\\e[1~", "ed-move-to-beg"},
                                      {"\\e[4~", "ed-move-to-end"},
                                      {"\\e[1;5C", "em-next-word"},
                                      {"\\e[1;5D", "ed-prev-word"}}) {
    el_set(editor, EL_BIND, key, function, nullptr);
  }
}

std::optional<std::string> LineEditor::read() {
  const BracketedPaste paste;
  std::string message;
  for (;;) {
    el_set(editor_.get(), EL_PROMPT, message.empty() ? first_prompt : later_prompt);
    int count = 0;
    const char* line = el_gets(editor_.get(), &count);
    if (line == nullptr) {
      const bool is_interrupted = count < 0 && errno == EINTR;
      std::fputs("\n", stderr);
      return is_interrupted ? std::optional<std::string>("") : std::nullopt;
    }
    if (std::exchange(is_dropped_, false)) return "";
    message += line;
    if (!message.ends_with("\\\n")) break;
    message.erase(message.size() - 2, 1);
  }
  message.erase(message.find_last_not_of("\r\n") + 1);
  if (!message.empty()) remember(message);
  return message;
}

void LineEditor::remember(const std::string& message) {
  HistEvent event{};
  history(history_.get(), &event, H_ENTER, message.c_str());
  if (history_file_.empty() || history(history_.get(), &event, H_SAVE, history_file_.c_str()) >= 0) return;
  warning("cannot write the history to {}", std::exchange(history_file_, {}));
}

}  // namespace nybble::cli
