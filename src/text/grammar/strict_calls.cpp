#include "text/grammar/strict_calls.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "text/grammar/spelled_calls.h"
#include "text/grammar/tool_schemas.h"
#include "text/grammar/value_matcher.h"

namespace nybble {
namespace {

// The JSON of a call stands between `opener` and `closer`. If there is a `header`, the text from it to the opener names
// the tool and the JSON is the arguments; if not, the JSON is the whole call.
struct CallMarks {
  ToolSyntax syntax;
  std::string_view header;
  std::string_view opener;
  std::string_view closer;
  int32_t feeds;  // around the JSON
};

constexpr std::array<CallMarks, 3> kCallMarks = {{
    {ToolSyntax::kHermes, "", "<tool_call>", "</tool_call>", 1},
    {ToolSyntax::kKimi, "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>", 0},
    {ToolSyntax::kHarmony, "<|start|>", "<|message|>", "<|call|>", 0},
}};

const CallMarks* marks_of(ToolSyntax syntax) {
  const auto* marks = std::ranges::find(kCallMarks, syntax, &CallMarks::syntax);
  return marks == kCallMarks.end() ? nullptr : marks;
}

// Harmony's header holds "to=functions.NAME", and Kimi's is "functions.NAME:INDEX".
std::string_view tool_named_in(std::string_view header, ToolSyntax syntax) {
  constexpr std::string_view kSpaces = " \t\r\n";
  if (syntax == ToolSyntax::kHarmony) {
    const size_t recipient = header.rfind("to=");
    if (recipient == std::string_view::npos) return "";
    header.remove_prefix(recipient + 3);
  } else {
    header = header.substr(0, header.rfind(':'));
  }
  header.remove_prefix(std::min(header.find_first_not_of(kSpaces), header.size()));
  if (header.starts_with("functions.")) header.remove_prefix(header.find('.') + 1);
  return header.substr(0, header.find_first_of(kSpaces));
}

struct CallGrammar final : ReplyGrammar, std::enable_shared_from_this<CallGrammar> {
  std::unique_ptr<TokenConstraint> start(std::span<const int32_t> prompt) const override;

  std::shared_ptr<const TokenIndex> index;
  std::vector<int32_t> end_tokens;  // and the closer: none of them may stand in a call
  ReplySyntax syntax;
  std::optional<int32_t> header;
  int32_t opener = 0;
  int32_t closer = 0;
  Grammar grammar;
  NodeId whole_call = 0;                                 // without a header
  std::map<std::string, NodeId, std::less<>> arguments;  // with one, by the name of a strict tool
};

class CallConstraint final : public TokenConstraint {
 public:
  explicit CallConstraint(std::shared_ptr<const CallGrammar> calls)
      : calls_(std::move(calls)), matcher_(calls_->grammar, *calls_->index, calls_->end_tokens) {
    // The prompt holds the start of harmony's first header.
    if (calls_->syntax.tools == ToolSyntax::kHarmony) header_ = "";
  }

  bool fill_mask(std::span<uint32_t> mask) override {
    if (in_call_) matcher_.fill_mask(mask, {&calls_->closer, 1});
    return in_call_;
  }

  void accept(int32_t token) override {
    const Tokenizer& tokenizer = calls_->index->tokenizer();
    if (in_call_) {
      in_call_ = token != calls_->closer;
      if (in_call_) matcher_.accept(token);
    } else if (token == calls_->opener) {
      open_call();
    } else if (token == calls_->header) {
      header_ = "";
    } else if (header_) {
      *header_ += tokenizer.is_special(token) ? " " : tokenizer.token_bytes(token);
    }
  }

  void mark() override {
    marked_ = std::tie(header_, in_call_);
    matcher_.mark();
  }

  void rewind() override {
    std::tie(header_, in_call_) = std::move(marked_);
    matcher_.rewind();
  }

 private:
  void open_call() {
    if (!calls_->header) {
      begin(calls_->whole_call);
    } else if (const std::optional<std::string> header = std::exchange(header_, std::nullopt)) {
      const auto found = calls_->arguments.find(tool_named_in(*header, calls_->syntax.tools));
      if (found != calls_->arguments.end()) begin(found->second);
    }
  }

  void begin(NodeId root) {
    matcher_.start(root);
    in_call_ = true;
  }

  std::shared_ptr<const CallGrammar> calls_;
  ValueMatcher matcher_;
  std::optional<std::string> header_;  // with a space for each special token
  bool in_call_ = false;
  std::tuple<std::optional<std::string>, bool> marked_;
};

std::unique_ptr<TokenConstraint> CallGrammar::start(std::span<const int32_t> /*prompt*/) const {
  return std::make_unique<CallConstraint>(shared_from_this());
}

}  // namespace

bool wants_strict_calls(const ConstraintSpec& spec) {
  return spec.tools && spec.syntax.tools != ToolSyntax::kNone &&
         (spec.only_these_tools || has_strict_tool(*spec.tools));
}

std::shared_ptr<const ReplyGrammar> compile_strict_calls(const ConstraintSpec& spec,
                                                         std::shared_ptr<const TokenIndex> index,
                                                         std::vector<int32_t> end_tokens) {
  const CallMarks* marks = marks_of(spec.syntax.tools);
  const auto is_token = [&](std::string_view mark) { return mark.empty() || index->find(mark); };
  // A header is free, and so could name any tool.
  if (marks == nullptr || !is_token(marks->header) || !is_token(marks->opener) || !is_token(marks->closer) ||
      (spec.only_these_tools && !marks->header.empty())) {
    const CallStyle* style = find_call_style(spec.syntax.tools);
    if (style == nullptr) fail("a strict tool needs the tokens of the tool-call parser, and the model lacks them");
    return compile_spelled_calls(spec, *style, std::move(index), std::move(end_tokens));
  }

  auto calls = std::make_shared<CallGrammar>();
  calls->syntax = spec.syntax;
  if (!marks->header.empty()) calls->header = index->find(marks->header);
  calls->opener = *index->find(marks->opener);
  calls->closer = *index->find(marks->closer);
  calls->index = std::move(index);
  calls->end_tokens = std::move(end_tokens);
  calls->end_tokens.push_back(calls->closer);

  GrammarBuilder builder;
  const auto root_of = [&](ValueId value) { return builder.root(value, marks->feeds, marks->feeds); };
  const std::vector<ToolSchema> tools = read_tool_schemas(*spec.tools);
  if (calls->header) {
    for (const ToolSchema& tool : tools) {
      if (tool.strict) calls->arguments[tool.name] = root_of(compile_arguments(tool, builder));
    }
  } else {
    calls->whole_call = root_of(compile_call(tools, true, builder));
  }
  calls->bytes = builder.budget().bytes();
  calls->grammar = std::move(builder.grammar());
  return calls;
}

}  // namespace nybble
