#include "text/reply/reply_splitter.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "text/reply/calls/json_call.h"
#include "text/reply/calls/syntaxes.h"
#include "text/reply/choose_syntax.h"
#include "text/reply/granite_thoughts.h"
#include "text/reply/harmony.h"
#include "text/reply/muse_messages.h"
#include "text/reply/reply_writer.h"
#include "text/reply/tag_reader.h"
#include "text/reply/think_tags.h"
#include "text/reply/thought_channel.h"

namespace nybble {
namespace {

class NoMarkup final : public Markup {
 public:
  std::span<const std::string_view> tags() const override { return {}; }
  ReplyPiece read_tag(std::string_view tag) override { return read_text(tag); }
  ReplyPiece read_text(std::string_view bytes) override { return {ReplyPart::kAnswer, std::string(bytes)}; }
  ReplyPiece end_turn() override { return {}; }
  bool in_reasoning() const override { return false; }
};

ToolSyntax syntax_of_calls(const ReplyOptions& options) {
  return options.forced_calls ? options.syntax.forced : options.syntax.tools;
}

std::unique_ptr<Markup> make_markup(const Tokenizer& tokenizer, const ReplyOptions& options,
                                    std::span<const int32_t> prompt) {
  const ReasoningSyntax reasoning = options.syntax.reasoning;
  const ToolSyntax tools = syntax_of_calls(options);
  if (reasoning == ReasoningSyntax::kHarmony || tools == ToolSyntax::kHarmony) {
    return harmony_markup(tokenizer, prompt, tools == ToolSyntax::kHarmony);
  }
  if (reasoning == ReasoningSyntax::kMuse || tools == ToolSyntax::kMuse) return muse_markup(tokenizer, prompt);
  if (reasoning == ReasoningSyntax::kNone) return std::make_unique<NoMarkup>();
  std::string_view opener = tag_that_ends_reasoning(tools);
  // A grammar of the whole answer follows only a tag that is a token. Otherwise it waits for the reasoning's own end.
  if ((options.forced_calls || options.binds_answer) && !tokenizer.find(opener)) opener = "";
  if (reasoning == ReasoningSyntax::kGranite) return granite_markup(opener);
  if (reasoning == ReasoningSyntax::kGemma) return thought_channel_markup(tokenizer, prompt, opener == kGemmaCallBegin);
  return think_tag_markup(tokenizer, prompt, opener.empty() ? std::nullopt : std::optional(opener));
}

// Null where the answer holds no calls.
std::unique_ptr<CallParser> make_call_parser(const ReplyOptions& options, ReplyWriter& writer) {
  const ToolSchemas tools(options.tools);
  switch (syntax_of_calls(options)) {
    case ToolSyntax::kHermes:
      return hermes_calls(writer);
    case ToolSyntax::kQwen3Coder:
      return qwen3_coder_calls(writer, tools);
    case ToolSyntax::kKimi:
      return kimi_calls(writer);
    case ToolSyntax::kLlamaJson:
      return llama_calls(writer, tools);
    case ToolSyntax::kMiniMax:
      return minimax_calls(writer, tools);
    case ToolSyntax::kGemma:
      return gemma_calls(writer, tools);
    case ToolSyntax::kMiniMaxM2:
      return minimax_m2_calls(writer, tools);
    case ToolSyntax::kGlm45:
    case ToolSyntax::kGlm47:
      return glm_calls(writer, tools);
    case ToolSyntax::kMistral:
    case ToolSyntax::kMistralList:
      return mistral_calls(writer);
    case ToolSyntax::kGranite:
      return granite_calls(writer);
    case ToolSyntax::kPhi:
      return phi_calls(writer);
    case ToolSyntax::kNemotron:
      return nemotron_calls(writer);
    case ToolSyntax::kPythonic:
      return pythonic_calls(writer, tools);
    case ToolSyntax::kDeepSeekV3:
    case ToolSyntax::kDeepSeekV31:
      return deepseek_calls(writer);
    case ToolSyntax::kDeepSeekV32:
      return deepseek_v32_calls(writer, tools);
    case ToolSyntax::kDeepSeekV4:
      return deepseek_v4_calls(writer, tools);
    case ToolSyntax::kDeepSeekV41:
      return deepseek_v41_calls(writer, tools);
    case ToolSyntax::kMuse:
      return muse_calls(writer, tools);
    case ToolSyntax::kHarmony:
    case ToolSyntax::kNone:
      break;
  }
  return options.forced_calls ? forced_calls(writer) : nullptr;
}

}  // namespace

// Ids become tags and text, the markup sorts those into parts, and the call parser takes the calls out of the answer.
struct ReplySplitter::Stages {
  Stages(const Tokenizer& vocabulary, ReplyOptions options, std::span<const int32_t> prompt)
      : tokenizer(vocabulary),
        skip_special_tokens(options.skip_special_tokens),
        tokens_before_stops(options.min_tokens),
        markup(make_markup(tokenizer, options, prompt)),
        reader(tokenizer, markup->tags()),
        writer(tokenizer, TextStream(tokenizer, std::move(options.stop_strings), true, options.include_stop_string),
               options.forced_calls || options.syntax.tools != ToolSyntax::kNone),
        calls(make_call_parser(options, writer)) {
    if (calls && options.binds_answer && !options.answer_holds_calls) calls->expect_calls_only_at_start();
  }

  bool skips(int32_t id) const {
    if (!skip_special_tokens || !tokenizer.is_special(id) || reader.is_tag(id)) return false;
    // DeepSeek's ｜DSML｜ is only a part of its tags.
    const auto holds_token = [&](std::string_view tag) { return tag.find(tokenizer.token_bytes(id)) != tag.npos; };
    return !calls || std::ranges::none_of(calls->tags(), holds_token);
  }

  void route(const ReplyPiece& piece) {
    if (piece.starts_message) start_message(piece);
    if (piece.part == ReplyPart::kReasoning) {
      writer.write_reasoning(piece.bytes);
    } else if (piece.part == ReplyPart::kArguments) {
      for (const char byte : piece.bytes) arguments->read(byte);
    } else if (calls) {
      calls->read(piece.bytes);
    } else {
      writer.write_answer(piece.bytes);
    }
  }

  void start_message(const ReplyPiece& piece) {
    if (calls) calls->end_message(true);
    writer.end_call();
    writer.start_message();
    if (piece.part != ReplyPart::kArguments) return;
    writer.start_call(piece.function);
    arguments.emplace(writer);
  }

  Tokenizer tokenizer;
  bool skip_special_tokens;
  int tokens_before_stops;
  std::unique_ptr<Markup> markup;
  TagReader reader;
  ReplyWriter writer;
  std::unique_ptr<CallParser> calls;
  std::optional<ArgumentsReader> arguments;  // of a call that is a message of its own
  int reasoning_tokens = 0;
};

ReplySplitter::ReplySplitter(const Tokenizer& tokenizer, std::vector<std::string> stop_strings)
    : ReplySplitter(tokenizer, ReplyOptions{.stop_strings = std::move(stop_strings)}, {}) {}

ReplySplitter::ReplySplitter(const Tokenizer& tokenizer, std::vector<std::string> stop_strings,
                             std::span<const int32_t> prompt)
    : ReplySplitter(tokenizer, ReplyOptions{{choose_syntax(tokenizer, "", "", "").reasoning}, std::move(stop_strings)},
                    prompt) {}

ReplySplitter::ReplySplitter(const Tokenizer& tokenizer, ReplyOptions options, std::span<const int32_t> prompt)
    : stages_(std::make_unique<Stages>(tokenizer, std::move(options), prompt)) {}

ReplySplitter::ReplySplitter(ReplySplitter&&) noexcept = default;
ReplySplitter& ReplySplitter::operator=(ReplySplitter&&) noexcept = default;
ReplySplitter::~ReplySplitter() = default;

ReplyText ReplySplitter::push(int32_t id) {
  if (stopped()) return {};
  stages_->writer.answer().ignore_stops(stages_->tokens_before_stops-- > 0);
  Markup& markup = *stages_->markup;
  const bool was_reasoning = markup.in_reasoning();
  if (!stages_->skips(id)) {
    for (const auto& [bytes, is_tag] : stages_->reader.read(id)) {
      stages_->route(is_tag ? markup.read_tag(bytes) : markup.read_text(bytes));
    }
  }
  if (was_reasoning && markup.in_reasoning()) ++stages_->reasoning_tokens;
  return stages_->writer.take();
}

ReplyText ReplySplitter::finish(Ending ending) {
  Stages& stages = *stages_;
  const bool complete = ending == Ending::kEndOfTurn;
  stages.route(stages.markup->read_text(stages.reader.flush()));
  stages.route(complete ? stages.markup->end_turn() : stages.markup->cut_short());
  if (stages.calls) stages.calls->end_message(complete);
  if (complete) stages.writer.end_call();
  stages.writer.finish();
  return stages.writer.take();
}

const std::string& ReplySplitter::stop_string() const { return stages_->writer.answer().stop_string(); }

int ReplySplitter::reasoning_tokens() const { return stages_->reasoning_tokens; }

}  // namespace nybble
