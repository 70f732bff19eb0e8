// Two bytes that choose the syntax, and then a reply, in which a byte from 0x80 to 0x9F is an added token.

#include "base/json_value.h"
#include "fuzz/target.h"
#include "text/reply/reply_splitter.h"
#include "tokenizer/small_tokenizer.h"

void nybble::fuzz::run(std::string_view input) {
  static const Tokenizer kTokenizer =
      test::with_tokens({"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>",
                         "<|return|>", "<|python_tag|>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>",
                         "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"},
                        {"<think>", "</think>", "<mm:think>", "</mm:think>", "<tool_call>", "</tool_call>",
                         "]<]minimax[>[", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"});
  static const auto kTools = std::make_shared<const Json>(Json::parse(R"([{"type": "function", "function": {"name": "f",
      "parameters": {"properties": {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}, "b": {"type": "boolean"},
                     "l": {"type": "array", "items": {"$ref": "#"}}, "o": {"anyOf": [{"type": "object"}]}}}}}])"));
  if (input.size() < 2) return;
  const auto choice = static_cast<uint8_t>(input.front());
  const auto tools =
      static_cast<ToolSyntax>(static_cast<uint8_t>(input[1]) % (static_cast<int>(ToolSyntax::kMuse) + 1));
  ReplySplitter splitter(kTokenizer,
                         ReplyOptions{.syntax = {static_cast<ReasoningSyntax>(choice / 2 % 6), tools},
                                      .stop_strings = {"STOP"},
                                      .tools = kTools,
                                      .forced_calls = choice >= 224},
                         {});
  int calls = 0;
  const auto check = [&](const ReplyText& text) {
    Json all = {text.reasoning, text.answer};
    for (const ToolCallDelta& call : text.calls) {
      require(call.index >= 0 && call.index <= calls && (call.index == calls) != call.name.empty(),
              "calls count up, named once");
      calls = std::max(calls, call.index + 1);
      all.push_back({call.id, call.name, call.arguments});
    }
    all.dump();  // throws unless it is UTF-8
  };
  for (const uint8_t byte : input.substr(2)) {
    if (!splitter.stopped()) check(splitter.push(byte / 32 == 4 ? test::kStart + byte % 32 : byte));
  }
  check(splitter.finish(choice % 2 == 0 ? ReplySplitter::Ending::kEndOfTurn : ReplySplitter::Ending::kCutShort));
}
