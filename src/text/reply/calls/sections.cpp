// Kimi's and DeepSeek's calls: in a section, each is a header that names the function, a separator, and JSON.

#include <optional>

#include "text/reply/calls/function_name.h"
#include "text/reply/calls/json_call.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

struct SectionTags {
  std::string_view section_begin;
  std::string_view section_end;
  std::string_view call_begin;
  std::string_view separator;
  std::string_view call_end;
  bool header_is_id;
};

constexpr SectionTags kKimi = {kKimiSectionBegin,     "<|tool_calls_section_end|>",
                               "<|tool_call_begin|>", "<|tool_call_argument_begin|>",
                               "<|tool_call_end|>",   true};
constexpr SectionTags kDeepSeek = {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>",
                                   "<｜tool▁sep｜>",         "<｜tool▁call▁end｜>",  false};

class SectionCalls final : public CallParser {
 public:
  SectionCalls(ReplyWriter& writer, const SectionTags& tags)
      : CallParser(writer, {tags.section_begin, tags.section_end, tags.call_begin, tags.separator, tags.call_end}),
        tags_(tags) {}

 private:
  // kLateName and kFence are those of DeepSeek-V3 and R1.
  enum class Place { kText, kSection, kHeader, kLateName, kFence, kArguments, kAfterCall };

  void read_tag(std::string_view tag) override {
    if (place_ == Place::kArguments && arguments_->in_string()) return read_as_text(tag);
    if (in_call()) writer().end_call();
    if (place_ == Place::kHeader && tag == tags_.separator && end_header()) return;
    if (in_call() && (tag == tags_.call_end || tag == tags_.section_end)) {
      place_ = tag == tags_.call_end ? Place::kAfterCall : Place::kText;
      return;
    }
    if (place_ != Place::kSection || tag != tags_.call_begin) release_held();
    place_ = tag == tags_.call_begin ? Place::kHeader : tag == tags_.section_begin ? Place::kSection : Place::kText;
    header_.clear();
    if (place_ != Place::kText) {
      hold(tag);
    } else if (tag != tags_.section_end || !writer().has_calls()) {
      writer().write_answer(tag);
    }
  }

  void read_byte(char byte) override {
    if (place_ == Place::kLateName && (byte == '\n' || byte == '{') && announce(header_.empty() ? kType : header_)) {
      place_ = Place::kFence;
    }
    if (place_ == Place::kFence && byte == '{') place_ = Place::kArguments;
    if (place_ == Place::kArguments) return arguments_->read(byte);
    if (place_ == Place::kFence || (place_ == Place::kAfterCall && is_space(byte))) return;
    hold(byte);
    if ((place_ == Place::kHeader || place_ == Place::kLateName) && header_.size() < kMaxNameBytes) {
      header_ += byte;
    } else if (place_ != Place::kSection || !is_space(byte)) {
      release_held();
      place_ = Place::kText;
    }
  }

  // False if it names no function.
  bool end_header() {
    const std::string_view header = trim_spaces(header_);
    if (tags_.header_is_id) return announce_by_id(header);
    if (header != kType) return announce(header);
    hold(tags_.separator);
    header_.clear();
    place_ = Place::kLateName;
    return true;
  }

  // The id is the only carrier of the name.
  bool announce_by_id(std::string_view id) {
    constexpr std::string_view kPrefix = "functions.";
    const size_t colon = id.find_last_not_of("0123456789");
    const bool numbered = colon != std::string_view::npos && id[colon] == ':';
    std::string_view name = numbered ? id.substr(0, colon) : id;
    if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
    return announce(name, numbered ? id : "");
  }

  bool announce(std::string_view name, std::string_view id = "") {
    name = trim_spaces(name);
    if (!is_function_name(name)) return false;
    drop_held();
    writer().start_call(name, id);
    arguments_.emplace(writer());
    place_ = Place::kArguments;
    return true;
  }

  bool in_call() const override {
    return place_ == Place::kFence || place_ == Place::kArguments || place_ == Place::kAfterCall;
  }

  void reset(bool /*complete*/) override { place_ = Place::kText; }

  static constexpr std::string_view kType = "function";

  SectionTags tags_;
  Place place_ = Place::kText;
  std::string header_;
  std::optional<ArgumentsReader> arguments_;
};

}  // namespace

std::unique_ptr<CallParser> kimi_calls(ReplyWriter& writer) { return std::make_unique<SectionCalls>(writer, kKimi); }

std::unique_ptr<CallParser> deepseek_calls(ReplyWriter& writer) {
  return std::make_unique<SectionCalls>(writer, kDeepSeek);
}

}  // namespace nybble
