#include "text/reply/reply_splitter.h"

#include <utility>

#include "text/reply/harmony.h"
#include "text/reply/think_tags.h"

namespace nybble {

ReplySplitter::ReplySplitter(const Tokenizer& tokenizer, std::vector<std::string> stop_strings)
    : reasoning_{TextStream(tokenizer, {})}, answer_{TextStream(tokenizer, std::move(stop_strings))} {}

ReplySplitter::ReplySplitter(const Tokenizer& tokenizer, std::vector<std::string> stop_strings,
                             std::span<const int32_t> prompt)
    : ReplySplitter(tokenizer, std::move(stop_strings)) {
  markup_ = harmony_markup(tokenizer, prompt);
  if (!markup_) markup_ = think_tag_markup(tokenizer, prompt);
}

ReplyText ReplySplitter::push(int32_t id) {
  return markup_ ? route(markup_->read(id)) : ReplyText{.answer = answer_.stream.push(id)};
}

ReplyText ReplySplitter::finish(Ending ending) {
  // Half a header cannot be told from a body that lacks one.
  ReplyText text = markup_ && ending == Ending::kEndOfTurn ? route(markup_->end_turn()) : ReplyText{};
  text.reasoning += reasoning_.stream.finish();
  text.answer += answer_.stream.finish();
  return text;
}

ReplyText ReplySplitter::route(const ReplyPiece& piece) {
  if (stopped()) return {};
  if (piece.part == ReplyPart::kReasoning) return {.reasoning = reasoning_.write(piece)};
  return {reasoning_.stream.finish(), answer_.write(piece)};
}

std::string ReplySplitter::Outlet::write(const ReplyPiece& piece) {
  if (piece.starts_message) owes_break = inside_line;
  if (piece.bytes.empty()) return {};
  inside_line = piece.bytes.back() != '\n';
  return stream.push_bytes(std::exchange(owes_break, false) ? '\n' + piece.bytes : piece.bytes);
}

}  // namespace nybble
