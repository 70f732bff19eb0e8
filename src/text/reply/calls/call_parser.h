#pragma once

// The base of the streaming tool-call parsers, one for each syntax of syntaxes.h. ReplySplitter feeds it the answer,
// and it writes to a ReplyWriter.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/reply_writer.h"
#include "text/reply/tag_scanner.h"

namespace nybble {

// Takes the calls out of an answer, and passes on the rest. It goes by text, a tag or a byte at a time, so the result
// is the same however the text was cut, and whether or not the vocabulary has the tags as tokens.
class CallParser {
 public:
  virtual ~CallParser() = default;

  void read(std::string_view bytes);
  // What follows is read as a new answer. A message that is not `complete` was cut short.
  void end_message(bool complete);

  // From now on, a tag is text unless the answer starts with one.
  void expect_calls_only_at_start() { tags_count_ = TagsCount::kIfFirst; }

  std::span<const std::string_view> tags() const { return scanner_.tags(); }

 protected:
  CallParser(ReplyWriter& writer, std::vector<std::string_view> tags) : writer_(writer), scanner_(std::move(tags)) {}

  virtual void read_tag(std::string_view tag) = 0;
  virtual void read_byte(char byte) = 0;
  // Whether a call has been announced and its markup is still open.
  virtual bool in_call() const = 0;
  virtual void reset(bool complete) = 0;

  void read_as_text(std::string_view bytes);
  void write_answer(char byte) { writer_.write_answer({&byte, 1}); }

  // Markup is held until it proves to be a call, which drops it, or to be none, which releases it into the answer.
  void hold(std::string_view markup) { held_ += markup; }
  void hold(char byte) { held_ += byte; }
  void drop_held() { held_.clear(); }
  void release_held();

  ReplyWriter& writer() const { return writer_; }

 private:
  enum class TagsCount { kAlways, kIfFirst, kNever };

  ReplyWriter& writer_;
  TagScanner scanner_;
  std::string held_;
  TagsCount tags_count_ = TagsCount::kAlways;
};

}  // namespace nybble
