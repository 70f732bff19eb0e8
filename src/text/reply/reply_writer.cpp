#include "text/reply/reply_writer.h"

#include <utility>

#include "text/reply/spaces.h"

namespace nybble {

ReplyWriter::ReplyWriter(const Tokenizer& tokenizer, TextStream answer, bool expect_calls)
    : reasoning_{TextStream(tokenizer, {})},
      answer_{std::move(answer)},
      arguments_(tokenizer, {}),
      holding_spaces_(expect_calls) {}

void ReplyWriter::start_message() {
  text_.reasoning += reasoning_.stream.finish();
  for (Outlet* outlet : {&reasoning_, &answer_}) outlet->owes_break = outlet->inside_line;
}

void ReplyWriter::write_reasoning(std::string_view bytes) {
  if (!answer().stopped()) text_.reasoning += reasoning_.write(bytes);
}

void ReplyWriter::write_answer(std::string_view bytes) {
  if (holding_spaces_ && is_blank(bytes)) {
    spaces_ += bytes;
    return;
  }
  holding_spaces_ = false;
  text_.answer += answer_.write(std::exchange(spaces_, {}).append(bytes));
}

void ReplyWriter::start_call(std::string_view name, std::string_view id) {
  if (answer().stopped()) return;
  end_call();
  text_.calls.push_back({calls_++, std::string(id), std::string(name)});
  lacks_arguments_ = true;
  holding_spaces_ = true;
  spaces_.clear();
}

void ReplyWriter::write_arguments(std::string_view bytes) {
  if (answer().stopped() || bytes.empty()) return;
  lacks_arguments_ = false;
  add_arguments(arguments_.push_bytes(bytes));
}

void ReplyWriter::end_call() {
  if (lacks_arguments_) write_arguments("{}");
  add_arguments(arguments_.finish());
}

void ReplyWriter::finish() {
  add_arguments(arguments_.finish());
  text_.reasoning += reasoning_.stream.finish();
  if (!has_calls()) text_.answer += answer_.write(std::exchange(spaces_, {}));
  text_.answer += answer_.stream.finish();
}

ReplyText ReplyWriter::take() { return std::exchange(text_, {}); }

void ReplyWriter::add_arguments(std::string_view text) {
  if (text.empty()) return;
  if (text_.calls.empty()) text_.calls.push_back({calls_ - 1});
  text_.calls.back().arguments += text;
}

std::string ReplyWriter::Outlet::write(std::string_view bytes) {
  if (bytes.empty()) return {};
  inside_line = bytes.back() != '\n';
  const std::string line_break = std::exchange(owes_break, false) ? stream.push_bytes("\n") : "";
  return line_break + stream.push_bytes(bytes);
}

}  // namespace nybble
